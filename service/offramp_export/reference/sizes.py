"""Which sizes of the dynamic axes to try, at a cost that stays bounded for large models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct, structs

from offramp.snapshot.options import Axis
from offramp_export.model.signature import Signature, Sizes, nearest, within
from offramp_export.refusal import some

# Budgets count elements computed. BERT-base computes about 0.13 million for a token.
ROUTINE = 4_000_000
WIDE = 16_000_000
LARGE = 80_000_000
BOUNDARY = 2_000_000_000

_PRIMES = (1031, 521, 263, 131, 67, 37, 19)
_SMALL = 8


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
    in_python: bool = False
    """Whether it is a branch of the model's own code, behind which more branches may lie."""
    step: int = 0
    """If the assumption holds again at every multiple of some number: the least such."""

    def explained(self, caches: Sequence[str]) -> Boundary:
        """The same, with the other axes' sizes and the caches that it renews added to `where`."""
        if not self.in_python:
            return self
        where = self.where.partition("), ")[0].removesuffix(")") + ")"
        if self.others:
            where += ", with " + " and ".join(f"{a!r} at {n}" for a, n in self.others.items())
        if caches:
            where += f", where it renews its cache in {some(caches)}"
        return structs.replace(self, where=where)

    def adds_nothing_to(self, known: Boundary) -> bool:
        """Whether the probes of a known boundary serve for this one too."""
        same = (self.axis, self.outside, self.others) == (known.axis, known.outside, known.others)
        same = same and self.step == known.step
        return same and self.in_python <= known.in_python and known.incidental <= self.incidental


@dataclass(frozen=True)
class SizePlanner:
    signature: Signature
    example: Sizes
    work: int
    squared: Mapping[str, float] = field(default_factory=dict)
    """The share of the work that grows with the square of an axis, where that was measured.

    It is negative where much of the work does not grow at all, as with padding.
    """

    def cost(self, sizes: Sizes) -> float:
        """An estimate of the work. Beyond the example, any axis but a batch may cost its square."""
        cost = float(self.work)
        for axis, size in sizes.items():
            ratio = size / max(self.example[axis], 1)
            share = self.squared.get(axis, 0 if self.is_batch(axis) else 1)
            if share < 0 < ratio - 1:
                cost *= 1 + (1 + 2 * share) * (ratio - 1)
            else:
                cost *= ratio * (1 + share * max(ratio - 1, 0))
        return cost

    def is_batch(self, axis: str) -> bool:
        """Whether the axis is the first of the inputs that have it, and the first declared."""
        return all(dim == 0 for _, dim in self.signature.places(axis)) and (
            len(self.example) == 1 or axis == next(iter(self.example))
        )

    def _clamp(self, axis: str, size: int) -> int:
        return nearest(self.signature.axes[axis], size)

    def _step(self, axis: str) -> int:
        return self.signature.axes[axis].multiple_of or 1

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
            axis: self._clamp(axis, min(size, most)) if self.is_batch(axis) else size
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
                steps = Axis(axis, multiple_of=self._step(axis))
                sizes = (nearest(steps, n, upwards=n > base[axis]) for n in wish if n > 0)
                options = (self.around(base, axis, size) for size in sizes)
                yield [each for each in options if within(self.signature.axes[axis], each[axis])]
        if len(base) > 1:
            # All at once: each by another step, or in proportion if the axes depend on each other.
            apart = {a: size + n * self._step(a) for n, (a, size) in enumerate(base.items(), 1)}
            doubled = {axis: 2 * size for axis, size in base.items()}
            yield [sizes for sizes in (apart, doubled) if self.signature.allows(sizes)]

    def _wishes(self, base: Sizes, axis: str) -> Iterator[list[int]]:
        bounds, given, small = self.signature.axes[axis], self.example[axis], base[axis]

        def affordable(budget: int, *sizes: int) -> list[int]:
            return [size for size in sizes if self.cost(self.around(base, axis, size)) <= budget]

        yield [nearest(bounds, 1)]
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
            yield affordable(LARGE, nearest(bounds, bounds.max))

    def past(self, boundary: Boundary, base: Sizes) -> Iterator[list[Sizes]]:
        """Probes on both sides of a boundary. The first list lies just outside."""

        def affordable(budget: int, *wish: int) -> list[Sizes]:
            options = ({**self.around(base, boundary.axis, n), **boundary.others} for n in wish)
            return [s for s in options if self.signature.allows(s) and self.cost(s) <= budget]

        # A model that exports in seconds must not take minutes to validate.
        most_work = min(BOUNDARY, (4 * LARGE if boundary.in_python else WIDE) + 1000 * self.work)
        size, further = boundary.outside, affordable(WIDE, 2 * boundary.outside)
        if size > boundary.inside and not boundary.incidental:
            steps = (8, 32, max(self.example[boundary.axis], 1))
            yield affordable(most_work, size, size + 1, *(_next_multiple(size, n) for n in steps))
            if boundary.in_python and not further:  # Two paths may meet at the boundary.
                most = self.signature.axes[boundary.axis].max or 2 * size
                further = affordable(
                    most_work,
                    self._clamp(boundary.axis, min(_next_multiple(size + size // 8, 32), most)),
                )
        else:
            yield affordable(WIDE if boundary.incidental else most_work, size)
        yield affordable(WIDE, boundary.inside)
        yield further
        if size < boundary.inside and not boundary.incidental:  # They may meet below as well.
            yield from (affordable(WIDE, below) for below in (size - 1, size // 2) if below)


def _next_multiple(size: int, step: int) -> int:
    return (size // step + 1) * step
