"""Which sizes of the dynamic axes to try, at a cost that stays bounded for large models."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from offramp_service.pipeline.internals import Assumption
from offramp_service.pipeline.model.signature import Signature, Sizes, within

# Budgets count elements computed. BERT-base computes about 0.13 million for a token.
ROUTINE = 4_000_000
WIDE = 16_000_000
LARGE = 80_000_000
BOUNDARY = 2_000_000_000

_PRIMES = (1031, 521, 263, 131, 67, 37, 19)
_SMALL = 8
_FARTHEST = 2**30


class Boundary(Struct, frozen=True):
    """A size at which an assumption of the exporter stops holding."""

    axis: str
    inside: int
    outside: int
    others: dict[str, int]
    """The sizes of the other axes that the assumption involves."""
    where: str
    incidental: bool
    corner: dict[str, int] = {}
    """For an assumption about several axes, how far they can grow together before it fails."""


@dataclass(frozen=True)
class SizePlanner:
    signature: Signature
    example: Sizes
    work: int
    squared: Mapping[str, float] = field(default_factory=dict)
    """The share of the work that grows with the square of an axis, where that was measured."""

    def cost(self, sizes: Sizes) -> float:
        """An estimate of the work. Beyond the example, any axis but a batch may cost its square."""
        cost = float(self.work)
        for axis, size in sizes.items():
            ratio = size / max(self.example[axis], 1)
            share = self.squared.get(axis, 0 if self._is_batch(axis) else 1)
            cost *= ratio * (1 + share * max(ratio - 1, 0))
        return cost

    def _is_batch(self, axis: str) -> bool:
        return all(dim == 0 for _, dim in self.signature.places(axis)) and (
            len(self.example) == 1 or axis == next(iter(self.example))
        )

    def _clamp(self, axis: str, size: int) -> int:
        bounds = self.signature.axes[axis]
        return min(max(size, bounds.min or 1), bounds.max or size or 1)

    def bases(self) -> Iterator[Sizes]:
        """Sizes for the routine probes, best first: the example's own, unless it is costly."""
        if self.work > ROUTINE:
            steps = [self._with_batch(self.example, 2)]
            while self.cost(steps[-1]) > ROUTINE and (half := self._halved(steps[-1])) != steps[-1]:
                steps.append(half)
            for sizes in reversed(steps):
                yield sizes if self.cost(sizes) <= WIDE else self._with_batch(sizes, 1)
        yield self.example

    def _with_batch(self, sizes: Sizes, most: int) -> dict[str, int]:
        return {
            axis: self._clamp(axis, min(size, most)) if self._is_batch(axis) else size
            for axis, size in sizes.items()
        }

    def _halved(self, sizes: Sizes) -> dict[str, int]:
        return {
            axis: self._clamp(axis, size // 2) if size >= 2 * _SMALL else size
            for axis, size in sizes.items()
        }

    def around(self, base: Sizes, axis: str, size: int) -> Sizes:
        """The base with one axis changed, and a batch of one if that makes it much cheaper."""
        sizes = {**base, axis: size}
        return sizes if self.cost(sizes) <= ROUTINE else {**self._with_batch(base, 1), axis: size}

    def choices(self, base: Sizes) -> Iterator[list[Sizes]]:
        """One list for each probe. The first of its sizes that the model accepts is used."""
        for axis in self.signature.axes:
            for wish in self._wishes(base, axis):
                allowed = (size for size in wish if within(self.signature.axes[axis], size))
                yield [self.around(base, axis, size) for size in allowed]
        if len(base) > 1:
            # All at once: each by another step, or in proportion if the axes depend on each other.
            apart = {axis: size + step for step, (axis, size) in enumerate(base.items(), 1)}
            doubled = {axis: 2 * size for axis, size in base.items()}
            yield [sizes for sizes in (apart, doubled) if self.signature.allows(sizes)]

    def _wishes(self, base: Sizes, axis: str) -> Iterator[list[int]]:
        bounds, given, small = self.signature.axes[axis], self.example[axis], base[axis]

        def affordable(budget: int, *sizes: int) -> list[int]:
            return [size for size in sizes if self.cost(self.around(base, axis, size)) <= budget]

        yield [1 if bounds.min is None else bounds.min]
        yield [small - 1, small - 2, small // 2]
        yield affordable(WIDE, small + 1, small + 2, 2 * small)
        yield affordable(ROUTINE, small + 2, small + 3)
        larger = [given + 1, given + 2, *(_next_multiple(given, n) for n in (8, 32)), 2 * given]
        if affordable(ROUTINE, given + 1):
            yield larger
        far = affordable(WIDE, *_PRIMES, 4 * given + 1, 4 * given)
        far += affordable(LARGE, 2 * given + 1, 2 * given)
        # Whatever it costs, one probe is larger than the example.
        yield [*sorted((size for size in far if size > given), reverse=True), *larger]
        if bounds.max is not None:
            yield affordable(LARGE, bounds.max)

    def past(self, boundary: Boundary, base: Sizes) -> Iterator[list[Sizes]]:
        """Probes on both sides of a boundary. The first list lies just outside."""
        outside = [boundary.outside]
        if boundary.outside > boundary.inside and not boundary.incidental:
            outside += [
                boundary.outside + 1,
                *(_next_multiple(boundary.outside, n) for n in (8, 32)),
            ]
        for wish, budget in (
            (outside, WIDE if boundary.incidental else BOUNDARY),
            ([boundary.inside], WIDE),
            ([2 * boundary.outside], WIDE),
        ):
            options = [
                {**self.around(base, boundary.axis, size), **boundary.others} for size in wish
            ]
            yield [s for s in options if self.signature.allows(s) and self.cost(s) <= budget]


def _next_multiple(size: int, step: int) -> int:
    return (size // step + 1) * step


def find_boundaries(
    assumptions: Sequence[Assumption], signature: Signature, traced: Sizes
) -> list[Boundary]:
    """For each assumption and axis, the nearest size on either side at which it fails."""
    boundaries: dict[tuple[str, int], Boundary] = {}
    for assumption in assumptions:
        for axis in sorted(assumption.axes):
            others = {other: traced[other] for other in sorted(assumption.axes - {axis})}
            for step in (1, -1):
                outside = _first_failure(assumption, traced, axis, step)
                if outside is not None and within(signature.axes[axis], outside):
                    boundary = Boundary(
                        axis,
                        outside - step,
                        outside,
                        others,
                        assumption.where,
                        assumption.incidental,
                        _corner(assumption, traced) if others else {},
                    )
                    if (
                        boundaries.setdefault((axis, outside), boundary).incidental
                        and not boundary.incidental
                    ):
                        boundaries[axis, outside] = boundary
    return list(boundaries.values())


def _corner(assumption: Assumption, traced: Sizes) -> dict[str, int]:
    def grown(sixteenths: int) -> dict[str, int]:
        return {axis: traced[axis] * sixteenths // 16 for axis in sorted(assumption.axes)}

    steps = range(16, _FARTHEST)
    first = bisect_left(steps, True, key=lambda n: not assumption.holds({**traced, **grown(n)}))
    return grown(steps[first - 1]) if 0 < first < len(steps) else {}


def _first_failure(assumption: Assumption, traced: Sizes, axis: str, step: int) -> int | None:
    """Scan the sizes nearby, then gallop and bisect."""
    start = traced[axis]
    reach = _FARTHEST if step > 0 else start - 1

    def fails(distance: int) -> bool:
        return not assumption.holds({**traced, axis: start + step * distance})

    nearby = range(1, min(reach, 2048) + 1)
    far = (min(2**power, reach) for power in range(12, math.ceil(math.log2(_FARTHEST)) + 1))
    good = 0
    for bad in (*nearby, *far):
        if bad and fails(bad):
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if fails(middle) else (middle, bad)
            return start + step * bad
        good = bad
    return None
