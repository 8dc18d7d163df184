"""The axes to convert with, best first. Each choice after the first answers a failure."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from offramp.snapshot.options import AUTO, GENERATE, Axis
from offramp_export.cache import store
from offramp_export.model.signature import Sizes, Tensors, declare, misfit, sizes_taken
from offramp_export.plan.discovery import discover
from offramp_export.plan.naming import Axes, named
from offramp_export.plan.part import Part
from offramp_export.progress import log
from offramp_export.reference.narrowing import combined, is_fixed, limits
from offramp_export.reference.sizes import Boundary
from offramp_export.refusal import Refusal, TooSlow
from offramp_export.trace.pace import Hurry

_MOST_ROUNDS = 4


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
    traced_at: Sizes | None = None
    """Other sizes than the example's to make the graph at."""
    hurry: Hurry | None = None
    """If it has the sides of pictures that were all of one size, and so may be given up."""


@dataclass(frozen=True)
class Failed:
    refusal: Refusal
    boundaries: Sequence[Boundary]


Choices = Generator[Choice, Failed | None, None]
"""Send it how the last choice ended. When there is no other, it raises the reason."""


def of(part: Part, formats: Mapping[str, object]) -> Choices:
    axes = part.request.options.dynamic_axes
    # A format with inputs of its own gains nothing from a search for the example's axes.
    if axes == AUTO and not all(name.startswith(GENERATE) for name in formats):
        yield from _found(part)
    failed = yield Choice({} if axes == AUTO else axes)
    assert failed is not None
    raise failed.refusal


def _found(part: Part) -> Choices:
    """A run keeps the axes of its earlier graphs for as long as they fit the model."""
    first, call = part.first, part.first.flat.call
    ranks = [tensor.dim() for tensor in first.inputs]
    passed = (each.tensors for each in part.calls if each.tensors and not each.is_filled)
    others = [tensors for tensors in passed if [tensor.dim() for tensor in tensors] == ranks]
    for earlier in store.found_axes(part.request.graphs):
        if earlier.code == first.coverage.code_digest(part.name) and earlier.fits(call):
            signature = declare(call, earlier.axes)
            if earlier.warnings or not any(misfit(signature, each) for each in others):
                yield Choice(earlier.axes, True, earlier.warnings)

    yield from _Narrowing(named(discover(first, others), call.tensors()), part, others).choices()


class _Narrowing:
    """From all the axes that PyTorch accepts, down to those that a file gets right."""

    def __init__(self, axes: Axes, part: Part, others: Sequence[Tensors]) -> None:
        self._axes = axes
        self._signature = signature = declare(part.first.flat.call, axes)
        self._sizes = sizes = signature.sizes_of(part.first.inputs)
        seen = list(map(signature.sizes_of, others))
        varied = {name for name in sizes if any(each[name] != sizes[name] for each in seen)}
        self._order = sorted(sizes, key=lambda name: (name != "batch", name not in varied))
        """First the axis that is most worth keeping."""
        self._guessed = [name for name in sizes if _is_side(name) and name not in varied]
        # One fixed part would fix the size of all that a pipeline makes.
        self._hurry = Hurry() if self._guessed and (part.whole or not part.name) else None
        self._tried: list[dict[str, Axis]] = []
        self._first: Refusal | None = None

    def choices(self) -> Choices:
        yield from self._from({})
        assert self._first is not None
        if self._guessed and self._first.code != "value_dependent_branch":
            yield from self._from(self._fixing([self._guessed]))
        # Where no probe shows which axis is at fault, as when an exporter raises, only trying does.
        main, *rest = self._units() or [[]]
        if rest and not rest[1:] and self._first.code != "value_dependent_branch":
            yield from self._from(self._fixing(rest))
        # Spare a model that no choice of axes can help all the other attempts.
        if main and (not rest or (yield from self._can_be_fixed())):
            for units in (*([unit] for unit in reversed(rest)), rest, [main], [main, *rest]):
                yield from self._from(self._fixing(units))
        raise self._last if isinstance(self._first, TooSlow) else self._first

    def _can_be_fixed(self) -> Generator[Choice, Failed | None, bool]:
        if (chosen := self._fixing(self._units())) in self._tried:
            return False
        if failed := (yield self._choice(chosen, is_trial=True)):
            self._last = failed.refusal
        return failed is None

    def _from(self, chosen: dict[str, Axis]) -> Choices:
        """These limits, and then those that each failure calls for."""
        for _ in range(_MOST_ROUNDS):
            if chosen in self._tried:
                return
            self._tried.append(chosen)
            failed = yield self._choice(chosen)
            assert failed is not None
            if (
                failed.refusal.code == "unstable"
            ):  # The inputs that show it stay, whatever the axes.
                raise failed.refusal
            self._first, self._last = self._first or failed.refusal, failed.refusal
            log(f"{' '.join(self._notes(chosen)) or 'With every axis'}: {failed.refusal.message}")
            free = [name for name in self._order if not is_fixed(chosen.get(name, Axis(name)))]
            sizes = {name: self._sizes[name] for name in free}
            more = limits(failed.refusal.wrong_at, failed.boundaries, sizes, free) or {}
            if chosen in ({}, self._fixing([self._guessed])) and more.keys() - self._guessed:
                yield from self._other_side(failed, chosen)
            chosen = combined(chosen, list(more.values()))

    def _other_side(self, failed: Failed, chosen: Mapping[str, Axis]) -> Choices:
        """The side of a branch that pads is often right where there is nothing to pad, too."""
        own = {name: size for name, size in self._sizes.items() if name not in chosen}
        # An exporter takes a size of 1 for a rule, and a probe may have it only to be cheap.
        wrong = sorted(failed.refusal.wrong_at, key=lambda at: 1 in at.values())
        others = ({n: s if s > 1 else max(own[n], 2) for n, s in at.items()} for at in wrong)
        sizes = next((each for each in others if each != own), None)
        if sizes and failed.refusal.code == "size_dependent_branch":
            choice = replace(self._choice(chosen), counterexamples=failed.refusal.inputs)
            yield replace(choice, notes=choice.notes if chosen else (), traced_at=sizes)

    def _units(self) -> list[list[str]]:
        """The axes in order. The sides of a picture stand or fall together."""
        units: dict[object, list[str]] = {}
        for name in self._order:
            units.setdefault(
                self._signature.places(name)[0][0] if _is_side(name) else name, []
            ).append(name)
        return list(units.values())

    def _fixing(self, units: Sequence[Sequence[str]]) -> dict[str, Axis]:
        return {n: Axis(n, self._sizes[n], self._sizes[n]) for unit in units for n in unit}

    def _choice(self, chosen: Mapping[str, Axis], *, is_trial: bool = False) -> Choice:
        axes = {
            name: {
                dim: limit
                for dim, axis in dims.items()
                if not is_fixed(limit := chosen.get(axis.name, axis))
            }
            for name, dims in self._axes.items()
        }
        guesses = any(not is_fixed(chosen.get(name, Axis(name))) for name in self._guessed)
        hurry = self._hurry if guesses else None
        if self._first is None:
            return Choice(axes, True, hurry=hurry)
        reason = self._first.message.split(" To export it")[0]
        note = f"{' '.join(self._notes(chosen))} With every axis dynamic: {reason}"
        return Choice(axes, True, [note], self._first.inputs, is_trial, None, hurry)

    def _notes(self, chosen: Mapping[str, Axis]) -> list[str]:
        return [
            f"The axis {name!r} is fixed at {self._sizes[name]}."
            if is_fixed(axis)
            else f"The files take {name!r} only {sizes_taken(axis)}."
            for name, axis in chosen.items()
        ]


def _is_side(name: str) -> bool:
    return name.endswith(("depth", "height", "width"))
