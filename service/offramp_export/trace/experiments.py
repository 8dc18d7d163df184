"""Finds out whether a read matters, by tracing again and telling Python something else."""

from __future__ import annotations

import contextlib
import dis
import io
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Literal

import torch

from offramp.snapshot.origin import origin
from offramp_export.internals import tracing_denied
from offramp_export.model.flat import as_tuple, copies
from offramp_export.model.signature import Tensors
from offramp_export.model.state import State
from offramp_export.reference.reference import Probe, Reference
from offramp_export.trace.recorder import Answerer, Recorder, truthful
from offramp_export.trace.source import Condition, condition_at
from offramp_export.trace.tape import Count, Read, Tape

_MOST_TRIALS = 32
_ASKING = re.compile(r"/offramp_export/|/torch/jit/_trace.py")


@dataclass(frozen=True)
class Trace:
    """One `torch.jit.trace`: its tape, and either the module or the error."""

    tape: Tape
    module: Any = None
    outputs: Tensors = ()
    error: Exception | None = None
    concealed: bool = False
    """Whether the user's code asked if it was being traced, and was told that it was not."""


def trace(
    reference: Reference,
    probe: Probe,
    answer: Answerer = truthful,
    emptied: Collection[Count] = (),
    *,
    conceal: bool = False,
) -> Trace:
    """Trace the model on a probe, and leave it as it was.

    Args:
        reference: It has the model.
        probe: The inputs.
        answer: What Python is told when it reads a tensor.
        emptied: Selections that are to find nothing.
        conceal: Keep the user's code off any path that it has for tracers alone.
    """
    askers = []

    def user_asks() -> bool:
        files = (frame.f_code.co_filename for frame in _frames())
        asker = next(file for file in files if not _ASKING.search(file))
        askers.append(origin(asker))
        return askers[-1] == "user"

    module = failure = None
    outputs: list[torch.Tensor] = []
    flat, recorder = reference.flat, Recorder(answer, emptied)
    with (
        State(flat.model),
        recorder.watching(flat),
        tracing_denied(user_asks) if conceal else contextlib.nullcontext(),
        flat.register_forward_hook(lambda _, __, result: outputs.extend(as_tuple(result))),
    ):
        try:
            module = torch.jit.trace(flat, copies(probe.inputs), check_trace=False)
        except MemoryError:
            raise
        except Exception as error:
            failure = error
        except SystemExit as error:
            failure = RuntimeError(f"The model exits with {error}.")
    return Trace(recorder.tape, module, tuple(outputs), failure, "user" in askers)


def matches(reference: Reference, probe: Probe, outputs: Tensors) -> bool:
    """Whether these are the probe's outputs, within the tolerance."""
    differences = map(reference.tolerance.compare, probe.outputs, outputs)
    return len(outputs) == len(probe.outputs) and all(d.passes for d in differences)


def condition_of(read: Read) -> Condition | None:
    """The `if` or `assert` in whose test the read was made."""
    code, line = read.stack[0]
    return condition_at(code.co_filename, line)


class Experiments:
    """Variations on one trace."""

    def __init__(self, reference: Reference, probe: Probe, base: Trace) -> None:
        self._reference = reference
        self._probe = probe
        self._base = base
        self._reads = {read.key: read for read in base.tape.reads}
        self._trials = 0
        self._without: dict[frozenset[Count], Literal["right", "raises", "wrong"]] = {}
        self._effects: dict[str, tuple[bool, bool]] = {}

    def _trace(self, answer: Answerer, emptied: Collection[Count] = ()) -> Trace:
        # A branch that the model did not really take must not report in the job's log.
        with contextlib.redirect_stdout(io.StringIO()):
            return trace(
                self._reference, self._probe, answer, emptied, conceal=self._base.concealed
            )

    def ends_call(self, check: Read, exception: str) -> bool:
        """Whether the exception of a failed check reaches the model's caller."""
        raised_at: list[Read] = []

        def fail(read: Read) -> Any:
            if read.site != check.site or raised_at:
                return read.answer
            raised_at.append(read)
            frame = next(frame for frame in _frames() if frame.f_code is check.stack[0][0])
            try:
                kind = eval(exception, frame.f_globals, frame.f_locals)
                error = kind.__new__(kind)
            except Exception:
                error = Exception()
            raise error

        result = self._trace(fail)
        # A handler that looks at the inputs before it raises again may also return.
        return not raised_at or bool(result.error and result.tape.reads[-1] is raised_at[0])

    def is_harmless(self, reads: Sequence[Read]) -> bool:
        """Whether the other answer to these conditions gives the same graph, or an exception."""
        self._trials = 0
        if not all(r.is_truth and r.key in self._reads and condition_of(r) for r in reads):
            return False
        return self._stays_the_same({read.key: read for read in reads}, set(self._reads))

    def _stays_the_same(self, flipped: Mapping[Any, Read], known: set[Any]) -> bool:
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            return False

        def flip(read: Read) -> Any:
            return not read.answer if read.key in flipped else read.answer

        result = self._trace(flip)
        if result.error is None:
            if result.tape.computation() != self._base.tape.computation():
                return False
            if not self._agrees_untraced(list(flipped.values()), flip):
                return False
        elif not _is_deliberate(result.error):
            return False
        elif len(first := flipped.keys() & self._reads) > 1:  # One check hides those after it.
            return all(self._stays_the_same({key: flipped[key]}, set(self._reads)) for key in first)
        # In `a and b`, only the other answer to `a` shows that there is a `b`.
        new = [read for read in result.tape.reads if read.key not in known]
        known = known | {read.key for read in new}
        return all(
            read.is_truth and self._stays_the_same({**flipped, read.key: read}, known)
            for read in new
        )

    def _agrees_untraced(self, reads: Sequence[Read], flip: Answerer) -> bool:
        """In `a and not is_tracing()`, the side that no trace takes must give the same outputs."""
        tests = {(r.stack[0][0], n) for r in reads if (c := condition_of(r)) for n in c.lines}
        with tracing_denied(lambda: any((f.f_code, f.f_lineno) in tests for f in _frames())):
            result = self._trace(flip)
        if result.error:
            return _is_deliberate(result.error)
        return result.tape.computation() == self._base.tape.computation() or matches(
            self._reference, self._probe, result.outputs
        )

    def without_selection(self, counts: Collection[Count]) -> Literal["right", "raises", "wrong"]:
        """What the graph does if these selections find nothing.

        An error counts as wrong unless the model returns nothing either, since another runtime may
        answer where PyTorch raises.
        """
        if (key := frozenset(counts)) not in self._without:
            model = self._trace(truthful, counts)
            graph = self._trace(lambda r: self._as_before(r) if r.is_truth else r.answer, counts)
            expected = replace(self._probe, outputs=model.outputs)
            if model.error or graph.error:
                is_empty = not model.error and not any(map(torch.numel, model.outputs))
                self._without[key] = "raises" if is_empty else "wrong"
            else:
                is_right = matches(self._reference, expected, graph.outputs)
                self._without[key] = "right" if is_right else "wrong"
        return self._without[key]

    def _as_before(self, read: Read) -> Any:
        return self._reads.get(read.key, read).answer

    def keeps(self, numbers: Mapping[Any, Any]) -> tuple[bool, bool]:
        """Whether the graph, and whether its outline, stay if reads give these numbers instead.

        Args:
            numbers: By the key of the read.
        """
        key = repr(list(numbers.values()))
        if key == repr([self._reads[read].answer for read in numbers]):
            return True, True

        def pretend(read: Read) -> Any:
            # A true size that is compared with such a number would have grown with it.
            return numbers.get(read.key, self._as_before(read))

        if key not in self._effects:
            result, base = self._trace(pretend), self._base.tape
            self._effects[key] = (
                not result.error and result.tape.computation() == base.computation(),
                not result.error and result.tape.outline() == base.outline(),
            )
        return self._effects[key]


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_deliberate(error: BaseException) -> bool:
    """Whether the model's own code raised it. An operator may fail only because of the pretence."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or origin((code := last.tb_frame.f_code).co_filename) == "runtime":
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
