"""Tries conversions with fewer and fewer axes, until one is right."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from offramp.snapshot.options import Axis
from offramp_export.model.signature import Sizes, narrowed
from offramp_export.plan.naming import Axes
from offramp_export.reference.sizes import Boundary
from offramp_export.refusal import Refusal

Attempt = Callable[[Axes, Sequence[str]], None]
"""Converts with these axes, and gives these warnings. Raises `Failed` if the axes may be why."""

_MOST_SUBSETS = 8


class Failed(Exception):
    def __init__(self, refusal: Refusal, boundaries: Sequence[Boundary]) -> None:
        self.refusal = refusal
        self.boundaries = boundaries


def convert(attempt: Attempt, axes: Axes, sizes: Sizes, varied: set[str]) -> None:
    """`sizes` are the example's, and `varied` names the axes that the recorded calls moved."""
    try:
        return attempt(axes, ())
    except Failed as failure:
        first = failure
    reason = first.refusal.message.split(" To export it")[0]
    if first.refusal.code != "size_dependent_branch" and sizes:
        try:  # Spare a model that no choice of axes can help all the other attempts.
            attempt({}, ())
        except Failed:
            raise first.refusal from None
    for choice, notes in _choices(axes, sizes, varied, first) if sizes else ():
        try:
            return attempt(choice, [f"{' '.join(notes)} With every axis dynamic: {reason}"])
        except Failed:
            continue
    raise first.refusal


def _choices(
    axes: Axes, sizes: Sizes, varied: set[str], failure: Failed
) -> Iterator[tuple[Axes, list[str]]]:
    """Bounds first, and then fewer axes. The batch and those that were seen to vary go last."""
    if failure.refusal.code == "size_dependent_branch":
        bounds = _bounds(failure.boundaries)
        if bounds:
            notes = [
                f"The files take {name!r} only {_span(axis)}." for name, axis in bounds.items()
            ]
            yield _changed(axes, lambda axis: bounds.get(axis.name, axis)), notes
    order = sorted(sizes, key=lambda name: (name != "batch", name not in varied))[::-1]
    subsets = [fixed for count in range(1, len(order)) for fixed in combinations(order, count)]
    subsets.sort(key=lambda fixed: "batch" in fixed)
    for fixed in dict.fromkeys(
        [*subsets[:_MOST_SUBSETS], *filter(None, [tuple(order[:-1])]), tuple(order)]
    ):
        notes = [f"The axis {name!r} is fixed at {sizes[name]}." for name in fixed]
        yield _changed(axes, lambda axis, fixed=fixed: None if axis.name in fixed else axis), notes  # type: ignore[misc]


def _bounds(boundaries: Sequence[Boundary]) -> dict[str, Axis]:
    bounds: dict[str, Axis] = {}
    for each in boundaries:
        if each.where and not (each.incidental or each.others):
            limits = (None, each.inside) if each.outside > each.inside else (each.inside, None)
            bounds[each.axis] = narrowed(bounds.get(each.axis, Axis(each.axis)), *limits)
    is_range = all(axis.min is None or axis.min != axis.max for axis in bounds.values())
    return bounds if is_range else {}


def _span(axis: Axis) -> str:
    ends = (f"from {axis.min}" if axis.min else "", f"up to {axis.max}" if axis.max else "")
    return " ".join(filter(None, ends))


def _changed(axes: Axes, change: Callable[[Axis], Axis | None]) -> Axes:
    return {
        name: {dim: changed for dim, axis in dims.items() if (changed := change(axis))}
        for name, dims in axes.items()
    }
