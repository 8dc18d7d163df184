"""The mildest limits on the axes that shut out every size at which a file was wrong."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from offramp.snapshot.options import Axis
from offramp_export.model.signature import Sizes, narrowed, within
from offramp_export.reference.sizes import Boundary


def limits(
    wrong_at: Sequence[Sizes], boundaries: Sequence[Boundary], example: Sizes, order: Sequence[str]
) -> dict[str, Axis] | None:
    """By axis. One that is to be fixed has `min` and `max` equal. None if no limits would help.

    Only a branch justifies a bound or a step. Without one, they would hide an operator that is
    wrong at scattered sizes. `order` has the axes, first the one that is most worth keeping.
    """
    fixed = [Axis(name, example[name], example[name]) for name in order]
    kept = [*fixed, *_of_branches(boundaries, example)]

    def shuts_out_all(axes: Sequence[Axis]) -> bool:
        return all(any(not within(a, sizes[a.name]) for a in axes) for sizes in wrong_at)

    if not wrong_at or not shuts_out_all(kept):
        return None
    for limit in list(kept):
        if shuts_out_all(others := [each for each in kept if each is not limit]):
            kept = others
    return combined({}, kept)


def _of_branches(boundaries: Sequence[Boundary], example: Sizes) -> Iterator[Axis]:
    """The harshest first."""
    branches = [each for each in boundaries if each.where and not each.incidental]
    for each in sorted(branches, key=lambda each: abs(each.inside - example[each.axis])):
        ends = (None, each.inside) if each.outside > each.inside else (each.inside, None)
        if not (each.others or each.step) and within(
            bound := Axis(each.axis, *ends), example[each.axis]
        ):
            yield bound
    for name, size in example.items():
        # The stages of a network halve a size in turn, and a probe shows only one.
        step = math.lcm(*(each.step for each in branches if each.axis == name and each.step))
        if step > 1 and size % step == 0:
            yield Axis(name, multiple_of=step)


def combined(axes: Mapping[str, Axis], more: Sequence[Axis]) -> dict[str, Axis]:
    merged = dict(axes)
    for limit in more:
        merged[limit.name] = narrowed(merged.get(limit.name, limit), limit)
    return merged


def is_fixed(axis: Axis) -> bool:
    return (
        axis.min is not None
        and axis.max is not None
        and axis.max - axis.min < (axis.multiple_of or 1)
    )
