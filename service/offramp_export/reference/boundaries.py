"""The search for the sizes at which an assumption stops holding."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from offramp_export.internals.guards import Assumption, Search
from offramp_export.internals.symbolic import OfSizes
from offramp_export.model.signature import Signature, Sizes, nearest
from offramp_export.reference.sizes import Boundary

_FARTHEST = 2**30
_COINCIDENCES = 5
_TURNS = (*range(12), *range(12, 500, 37))


def find_boundaries(
    assumptions: Sequence[Assumption], signature: Signature, traced: Sizes, pinned: Sizes
) -> list[Boundary]:
    """For each assumption and axis, the nearest size on either side at which it fails.

    Args:
        assumptions: What held while the model was recorded.
        signature: Only sizes within its bounds are searched.
        traced: The sizes at which the model was recorded.
        pinned: Those among them without which the model does not come to these assumptions.
    """
    ranges = {
        name: range(max(nearest(axis, 1), 1), (axis.max or _FARTHEST) + 1, axis.multiple_of or 1)
        for name, axis in signature.axes.items()
    }
    found: list[Boundary] = []
    for assumption in sorted(assumptions, key=lambda a: (a.incidental, not a.in_python)):
        search = _Search(assumption, ranges, traced, pinned)
        for boundary in (*search.along_each_axis(), *search.coincidences()):
            if not any(boundary.adds_nothing_to(known) for known in found):
                found.append(boundary)
    return found


class _Search:
    def __init__(
        self, assumption: Assumption, ranges: dict[str, range], traced: Sizes, pinned: Sizes
    ) -> None:
        self._assumption = assumption
        self._axes = sorted(assumption.axes)
        self._ranges = ranges
        self._traced = traced
        self._involved = sorted(assumption.axes | pinned.keys())

    def _boundary(self, axis: str, inside: int, outside: Sizes, corner: Sizes) -> Boundary:
        assumption = self._assumption
        others = {other: outside[other] for other in self._involved if other != axis}
        return Boundary(
            axis,
            inside,
            outside[axis],
            others,
            assumption.where,
            assumption.incidental,
            dict(corner),
            assumption.in_python,
            self._period(axis, outside[axis]),
        )

    def _period(self, axis: str, outside: int) -> int:
        """A step between the sizes at which it holds, as for `if height % 32: pad()`."""
        size = self._traced[axis]
        if self._assumption.incidental or self._assumption.search.factor != Search().factor:
            return 0
        steps = (n for n in range(2, size + 1) if size % n == 0 and outside % n)

        def holds_throughout(step: int) -> bool:
            sizes = (size + turns * step for turns in _TURNS)
            return all(self._assumption.holds({**self._traced, axis: each}) for each in sizes)

        if self._assumption.holds({**self._traced, axis: outside}) or all(
            self._assumption.holds({**self._traced, axis: size + n}) for n in range(size)
        ):
            return 0
        return next(filter(holds_throughout, steps), 0)

    def along_each_axis(self) -> Iterator[Boundary]:
        largest = dict(self._traced)
        for axis in self._axes:
            yield from self._from(self._traced, axis, -1)
            # Bounded axes may be too short to break it alone, and long enough together.
            growing = self._from(self._traced, axis, 1)
            if not growing and largest != self._traced and self._assumption.holds(largest):
                growing = self._from(largest, axis, 1)
            yield from growing
            if self._ranges[axis].stop <= _FARTHEST:
                largest[axis] = self._ranges[axis][-1]

    def _from(self, start: Sizes, axis: str, direction: int) -> list[Boundary]:
        step = direction * self._ranges[axis].step

        def at(distance: int) -> Sizes:
            return {**start, axis: start[axis] + step * distance}

        def fails(distance: int) -> bool:
            return not self._assumption.holds(at(distance))

        reach = (self._ranges[axis][-1 if step > 0 else 0] - start[axis]) // step
        first = _first(fails, reach, self._assumption.search)
        if first is None or first > self._assumption.search.scan:
            zeros = {_zero(gap, at, first or reach) for gap in self._assumption.gaps}
            first = next(filter(fails, sorted(filter(None, zeros))), first)
        if first is None:
            return []
        corner = self._corner() if len(self._axes) > 1 else {}
        return [self._boundary(axis, at(first - 1)[axis], at(first), corner)]

    def _corner(self) -> Sizes:
        def grown(sixteenths: int) -> dict[str, int]:
            sizes = {axis: self._traced[axis] * (16 + sixteenths) // 16 for axis in self._axes}
            return {axis: size - size % self._ranges[axis].step for axis, size in sizes.items()}

        def fails(sixteenths: int) -> bool:
            return not self._assumption.holds({**self._traced, **grown(sixteenths)})

        first = _first(fails, _FARTHEST, Search(1, self._assumption.search.factor))
        return grown(first - 1) if first else {}

    def coincidences(self) -> Iterator[Boundary]:
        """Sizes at which it fails only because two axes fit together, as in `h * w == 64`."""
        if self._assumption.search != Search():
            return
        for gap in self._assumption.gaps:
            for first, second in combinations(self._axes, 2):
                yield from self._spread(list(self._zeros(gap, first, second)), first, second)

    def _zeros(self, gap: OfSizes, first: str, second: str) -> Iterator[Sizes]:
        seconds, holds = self._ranges[second], self._assumption.holds
        for size in self._ranges[first][: Search().scan]:

            def at(distance: int, size: int = size) -> Sizes:
                return {**self._traced, first: size, second: seconds[0] + distance * seconds.step}

            distance = _zero(gap, at, len(seconds) - 1)
            if distance is None or holds(at(distance)):
                continue
            if not (holds(at(distance + 1)) or holds(at(2 * distance + 64))):
                return  # A threshold, which the search along each axis has found.
            yield at(distance)

    def _spread(self, points: list[Sizes], first: str, second: str) -> Iterator[Boundary]:
        """A few of the smaller points. The two paths may well agree at some, as at a square."""
        if not points:
            return

        def area(sizes: Sizes) -> int:
            return sizes[first] * sizes[second]

        most = 4 * max(area(self._traced), min(map(area, points)))
        points = [point for point in points if area(point) <= most]
        squarest = min(points, key=lambda point: max(point[first], point[second]))
        corner = {axis: squarest[axis] - 1 for axis in (first, second)}
        if all(self._traced[axis] <= size for axis, size in corner.items()):
            yield self._boundary(second, corner[second], squarest, corner)
        for point in (squarest, *points[:: math.ceil(len(points) / _COINCIDENCES)]):
            yield self._boundary(second, point[second] + 1, point, {})


def _first(is_true: Callable[[int], bool], reach: int, search: Search) -> int | None:
    """The least distance at which something is true: scan, then gallop and bisect."""
    good = 0
    while good < reach:
        bad = good + 1 if good < search.scan else min(good * search.factor, reach)
        if is_true(bad):
            return good + 1 + bisect_left(range(good + 1, bad), True, key=is_true)
        good = bad
    return None


def _zero(gap: OfSizes, at: Callable[[int], Sizes], reach: int) -> int | None:
    """The least distance at which a gap is closed or has changed its sign."""
    try:
        start = gap(at(0))
        return _first(lambda d: gap(at(d)) * start <= 0, reach, Search(1, 4)) if start else 0
    except ArithmeticError:
        return None
