"""Accounts for each thing that Python read during a trace, and that the graph therefore lacks.

A read of sizes is constant over the axes, or becomes an assumption, at whose ends probes are made.
A read of values is a check that ends the call, is shown to change nothing, or is frozen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from offramp.snapshot.origin import origin
from offramp_export.internals.guards import Assumption, Search
from offramp_export.model.signature import Sizes
from offramp_export.model.tensors import named_tensors
from offramp_export.reference.reference import Probe, Reference
from offramp_export.trace.experiments import Experiments, Trace, condition_of
from offramp_export.trace.formulas import Formula, Formulas
from offramp_export.trace.recorder import PIECES
from offramp_export.trace.replay import OutOfReach
from offramp_export.trace.source import goes_only_to_torch
from offramp_export.trace.tape import Depends, Read, Tape, ancestry

_BY_RUNNING = Search(scan=32)
_BY_TRACING = Search(scan=2, factor=16)
_LARGEST_PRETENCE = 2**24
_LARGEST_ALLOCATION = 2**14
_MOST_SUSPECTS = 8


class Decisions:
    """The reads on one tape."""

    def __init__(
        self, reference: Reference, probe: Probe, base: Trace, tape: Tape | None = None
    ) -> None:
        """`base` is a plain trace of the probe. `tape` is an exporter's, to take its place."""
        self.base = base
        self._reference = reference
        self._sizes = probe.sizes
        self._experiments = Experiments(reference, probe, base)
        self._repeatable = {read.key for read in base.tape.reads}
        self._formulas: dict[Read, Formula] = {}
        self._ends_call: dict[Any, bool] = {}
        # torch's own modules are written to be traced, but for an exception that the model catches.
        self.reads = [
            read
            for read in (tape or base.tape).reads
            if origin(read.stack[0][0].co_filename) != "runtime" or _exception(read)
        ]
        self.needs_selection: list[Read] = []
        """Short cuts for an empty selection, without which the graph raises."""
        self.compares_with_weights = False
        """Whether an assumption involves a tensor of the model, and so may change with a step."""

    @cached_property
    def _solver(self) -> Formulas:
        return Formulas(self._reference.signature, self._sizes)

    def _formula(self, read: Read) -> Formula:
        if read not in self._formulas:
            self._formulas[read] = self._solver.of(read)
        return self._formulas[read]

    def _is_on_values(self, read: Read) -> bool:
        if read.depends is Depends.VALUES:
            return True
        is_doubtful = read in self._formulas or read.may_be_on_values
        return is_doubtful and self._formula(read).on_values

    def _only_raises(self, read: Read) -> bool:
        if (exception := _exception(read)) is None:
            return False
        if read.site not in self._ends_call:
            self._ends_call[read.site] = self._experiments.ends_call(read, exception)
        return self._ends_call[read.site]

    def on_values(self, skipped: Collection[Any] = ()) -> list[Read]:
        """The reads of values, but for checks that end the call and those at `skipped` sites."""
        reads = (read for read in self.reads if read.site not in skipped)
        return [read for read in reads if self._is_on_values(read) and not self._only_raises(read)]

    def is_check(self, read: Read) -> bool:
        """Whether it reads values, and its other outcome is an exception that ends the call."""
        return self._is_on_values(read) and self._only_raises(read)

    def is_on_axes(self, read: Read) -> bool:
        """Whether it is a condition that the axes alone decide."""
        return read.is_truth and read.depends is Depends.SIZES and not self._formula(read).on_values

    def frozen(self, reads: Sequence[Read]) -> list[Read]:
        """Those among reads of values that cannot be shown to change nothing."""
        sites: dict[Any, list[Read]] = {}
        reads = [r for r in reads if not (self._is_unused(r) or self._only_skips_nothing(r))]
        for read in reads:
            sites.setdefault(read.site, []).append(read)
        harmless = [group for group in sites.values() if self._experiments.is_harmless(group)]
        together = [read for group in harmless for read in group]
        if len(harmless) > 1 and not self._experiments.is_harmless(together):
            return list(reads)
        return [read for read in reads if read not in together]

    def _is_unused(self, read: Read) -> bool:
        """Whether it is a length that only sizes a tensor which leads to no output."""
        code, line = read.stack[0]
        return (
            read.step.name == "__index__"
            and self._is_repeatable(read)
            and goes_only_to_torch(code.co_filename, line)
            and self._experiments.keeps({read.key: read.answer + 1})[0]
        )

    def _only_skips_nothing(self, read: Read) -> bool:
        """Whether it is a short cut for an empty selection, which the graph can do without."""
        if not (read.is_truth and read.depends is Depends.SIZES and _tests_for_zero(read)):
            return False
        formula = self._formula(read)
        counts = [count for count in formula.counts if count]
        if len(counts) < len(formula.counts) or not self._is_repeatable(read):
            return False
        nothing: dict[Any, int] = {**self._sizes, **dict.fromkeys(counts, 0)}
        something = ({**nothing, count: n} for count in counts for n in (1, 2, 2**20))
        try:
            if any(formula.at(sizes) != read.answer for sizes in something):
                return False
        except ArithmeticError:
            return False
        outcome = self._experiments.without_selection(counts)
        if outcome == "raises":
            self.needs_selection.append(read)
        return outcome != "wrong"

    def on_sizes(self, skipped: Collection[Any], *, with_checks: bool) -> list[Assumption]:
        """What the trace assumes of the axes, but for the reads at `skipped` sites."""
        assumptions: dict[Any, Assumption] = {}
        numbers = []
        for read in self.reads:
            if read.depends is not Depends.SIZES or read.site in skipped:
                continue
            if not with_checks and _exception(read):
                continue
            formula = self._formula(read)
            if formula.on_values or not formula.axes or self._only_raises(read):
                continue
            self.compares_with_weights |= self._involves_weights(read)
            if read.is_truth or read.step.name in PIECES or not self._is_repeatable(read):
                assumptions.setdefault(formula.text or read, _same_answer(read, formula))
            else:
                numbers.append(read)
        return [*assumptions.values(), *self._numbers_change_nothing(numbers)]

    def _is_repeatable(self, read: Read) -> bool:
        return read.key in self._repeatable

    @cached_property
    def _weights(self) -> set[int]:
        return set(map(id, named_tensors(self._reference.flat.model).values()))

    def _involves_weights(self, read: Read) -> bool:
        steps = ancestry([read.step], lambda step: step.sources)
        return any(id(value.constant) in self._weights for step in steps for value in step.sources)

    def _numbers_change_nothing(self, reads: Sequence[Read]) -> Iterator[Assumption]:
        """A size that became a plain number, as in `range` or `len`, can be followed no further.

        So the model is given the numbers that other sizes would give, until its graph changes.
        """

        largest = _LARGEST_PRETENCE

        def keeps(aspect: int, sizes: Sizes) -> bool:
            nonlocal largest
            if any(size > max(largest, self._sizes[axis] + 1) for axis, size in sizes.items()):
                return True
            try:
                numbers = {read.key: self._formula(read).at(sizes) for read in reads}
            except ArithmeticError:
                return True
            graph, outline = kept = self._experiments.keeps(numbers)
            if graph and not outline:  # The number sizes a tensor, though an unused one.
                largest = _LARGEST_ALLOCATION
            return kept[aspect]

        for axes in dict.fromkeys(self._formula(read).axes for read in reads):
            group = [read for read in reads if self._formula(read).axes == axes]
            suspects = {
                (abs(number - read.answer), number): self._formula(read).at
                for read in group
                for number in read.nearby
                if isinstance(read.answer, int | float) and number > 1
            }
            gaps = tuple(
                partial(_gap, suspects[key], key[1]) for key in sorted(suspects)[:_MOST_SUSPECTS]
            )
            where = f" ({', '.join(list(dict.fromkeys(read.line for read in group))[:3])})"
            # A number that changes the graph to no effect must not hide one more turn of a loop.
            for aspect in (0, 1):
                yield Assumption(
                    axes, partial(keeps, aspect), where, False, True, gaps, _BY_TRACING
                )


def _gap(at: Callable[[Sizes], Any], number: int, sizes: Sizes) -> Any:
    return at(sizes) - number


def _tests_for_zero(read: Read) -> bool:
    """Whether the condition is a number itself, or compares one with 0 or 1."""
    tested = read.step.inputs[0]
    if type(tested.number) is int:
        return True
    if tested.step is None or len(tested.step.inputs) != 1:
        return False
    return tested.step.arguments[0][1:] in ((0,), (1,))


def _exception(read: Read) -> str | None:
    condition = condition_of(read)
    return condition.raises if condition else None


def _same_answer(read: Read, formula: Formula) -> Assumption:
    def holds(sizes: Sizes) -> bool:
        try:
            return repr(formula.at(sizes)) == repr(read.answer)
        except ArithmeticError as error:
            return isinstance(error, OutOfReach)

    search = Search() if formula.text else _BY_RUNNING
    return Assumption(formula.axes, holds, f" ({read.line})", False, True, formula.gaps, search)
