"""The axes to convert with, best first. Each choice after the first answers a failure."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from offramp.snapshot.options import AUTO, GENERATE, Axis
from offramp_export.cache import store
from offramp_export.model.signature import Sizes, Tensors, declare, misfit, narrowed
from offramp_export.plan.discovery import discover
from offramp_export.plan.naming import Axes, named
from offramp_export.plan.part import Part
from offramp_export.progress import log
from offramp_export.reference.sizes import Boundary
from offramp_export.refusal import Refusal
from offramp_export.request import Request

_MOST_SUBSETS = 8


@dataclass(frozen=True)
class Choice:
    axes: Axes | str = field(default_factory=dict)
    is_found: bool = False
    """Whether the axes are Offramp's choice, and not the user's."""
    notes: Sequence[str] = ()
    counterexamples: Sequence[Tensors] = ()
    """Inputs that files with wider axes got wrong. Their values must pass at these sizes too."""
    is_trial: bool = False
    """Whether it only shows that some axes can work, and its files are not wanted."""


@dataclass(frozen=True)
class Failed:
    refusal: Refusal
    boundaries: Sequence[Boundary]


Choices = Generator[Choice, Failed | None, None]
"""Send it how the last choice ended. When there is no other, it raises the reason."""


def of(part: Part, request: Request, formats: Mapping[str, object]) -> Choices:
    axes = request.options.dynamic_axes
    # A format with inputs of its own gains nothing from a search for the example's axes.
    if axes == AUTO and not all(name.startswith(GENERATE) for name in formats):
        yield from _found(part, request)
    failed = yield Choice({} if axes == AUTO else axes)
    assert failed is not None
    raise failed.refusal


def _found(part: Part, request: Request) -> Choices:
    """A run keeps the axes of its earlier graphs for as long as they fit the model."""
    first, call = part.first, part.first.flat.call
    ranks = [tensor.dim() for tensor in first.inputs]
    passed = (each.tensors for each in part.calls if each.tensors and not each.is_filled)
    others = [tensors for tensors in passed if [tensor.dim() for tensor in tensors] == ranks]
    for earlier in store.found_axes(request.graphs):
        if earlier.code == first.coverage.code_digest() and earlier.fits(call):
            signature = declare(call, earlier.axes)
            if earlier.warnings or not any(misfit(signature, each) for each in others):
                yield Choice(earlier.axes, True, earlier.warnings)

    axes = named(discover(first, others), call.tensors())
    failed = yield Choice(axes, True)
    assert failed is not None
    refusal, signature = failed.refusal, declare(call, axes)
    log(f"With the axes {', '.join(signature.axes) or 'fixed'}: {refusal.message}")
    sizes, seen = signature.sizes_of(first.inputs), list(map(signature.sizes_of, others))
    narrower = Choice({}, True, counterexamples=refusal.inputs)
    # Spare a model that no choice of axes can help all the other attempts.
    is_branch = refusal.code == "size_dependent_branch"
    if sizes and (is_branch or not (yield replace(narrower, is_trial=True))):
        reason = refusal.message.split(" To export it")[0]
        varied = {name for name in sizes if any(each[name] != sizes[name] for each in seen)}
        for choice, notes in _narrower(axes, sizes, varied, failed):
            note = f"{' '.join(notes)} With every axis dynamic: {reason}"
            yield replace(narrower, axes=choice, notes=[note])
    raise refusal


def _narrower(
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
