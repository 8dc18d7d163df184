"""One model's conversion: the traces of it that all formats share, each made once."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import CodeType
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from offramp.snapshot.options import Options
from offramp.snapshot.origin import origin
from offramp_export.cache.key import GraphKey
from offramp_export.internals.guards import Assumption
from offramp_export.model.flat import FlatModel, copies, plain
from offramp_export.model.signature import Signature, Sizes, Tensors, narrowed
from offramp_export.model.state import State
from offramp_export.progress import Progress
from offramp_export.reference.boundaries import find_boundaries
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import Boundary
from offramp_export.refusal import NotApplicable, Refusal, TooSlow
from offramp_export.request import Request
from offramp_export.trace.caches import holds_on_probes, probe_to_trace
from offramp_export.trace.decisions import Decisions
from offramp_export.trace.experiments import Trace, matches, trace
from offramp_export.trace.exported import Exported, NeedsValue, export
from offramp_export.trace.pace import Hurry
from offramp_export.trace.recorder import Recorder
from offramp_export.trace.tape import Read

_MOST_OTHER_PATHS = 12


@dataclass
class Conversion:
    """Gives the formats their graphs, and sees to it that none loses a decision of Python's."""

    reference: Reference
    key: GraphKey | None
    """Equal for two jobs whose graphs can differ only in their weights."""
    request: Request
    folder: Path
    """Where the formats write."""
    progress: Progress
    code: Collection[CodeType]
    """The model's functions that the example ran."""
    hurry: Hurry | None = None
    """If some of the axes are only worth having if they come cheap."""
    _probed_boundaries: bool = False
    _sites: set[Any] = field(default_factory=set)
    """Where Python reads tensors, on the paths whose sizes are accounted for."""
    _verdicts: dict[tuple[Read, ...], list[Read]] = field(default_factory=dict)
    _followed: list[Probe] = field(default_factory=list)
    _frozen_elsewhere: list[Read] = field(default_factory=list)
    """Branches on values that the model takes only at other sizes than the traced."""

    @property
    def options(self) -> Options:
        return self.request.options

    @property
    def labels(self) -> dict[str, str]:
        """For the metadata of the files that have any."""
        return self.request.config.labels

    @property
    def flat(self) -> FlatModel:
        return self.reference.flat

    @property
    def signature(self) -> Signature:
        return self.reference.signature

    @cached_property
    def _probe(self) -> Probe:
        """What is traced. Exporters lose track of a tensor's subclass, so it goes if it can."""
        probe = probe_to_trace(self.reference)
        if all(type(tensor) is Tensor for tensor in probe.inputs):
            return probe
        bare = replace(probe, inputs=tuple(map(plain, probe.inputs)))
        with suppress(Exception):
            return (
                bare if matches(self.reference, probe, self.reference.run(bare.inputs)) else probe
            )
        return probe

    def tracing_inputs(self) -> Tensors:
        return copies(self._probe.inputs)

    def take_over(self, wider: Conversion) -> None:
        """A program for the same axes serves for narrower limits on them too."""
        made = {k: v for k, v in vars(wider).items() if k in ("_plain_export", "_export")}
        if wider.signature.inputs == self.signature.inputs and isinstance(
            made.get("_export"), Exported
        ):
            axes = made["_export"].signature.axes
            is_narrower = all(narrowed(a, axes[a.name]) == a for a in self.signature.axes.values())
            if is_narrower and wider._probe.sizes == self._probe.sizes:
                vars(self).update(made)

    @cached_property
    def _plain_export(self) -> Exported | Exception:
        return self._try_export(())

    @cached_property
    def _export(self) -> Exported | Exception:
        """If it stops at a branch that is accounted for, torch.export is told the trace's answer.

        Such is a size that was compared as a tensor, or a line that the user accepted.
        """
        plain = self._plain_export
        if not isinstance(plain, NeedsValue):
            return plain
        stops = [read for read in self._truths if read.line in plain.places]
        if not stops or not all(map(self._is_settled, stops)):
            return plain
        return self._try_export(self._answerable)

    @property
    def _truths(self) -> list[Read]:
        return [read for read in self._decisions.reads if read.is_truth]

    def _is_settled(self, read: Read) -> bool:
        return self._is_accepted(read) or self._decisions.is_on_axes(read)

    @property
    def _answerable(self) -> list[Read]:
        return [r for r in self._truths if self._is_settled(r) or self._decisions.is_check(r)]

    def _try_export(self, answered: Sequence[Read]) -> Exported | Exception:
        try:
            return self._export_with(self.code, answered)
        except TooSlow:
            raise
        except Exception as error:
            return error

    def _export_with(
        self, code: Collection[CodeType], answered: Sequence[Read], guarded: Sequence[Read] = ()
    ) -> Exported:
        given = self.flat, self.signature, self._probe.inputs
        self._before_tracing()
        return export(*given, code, answered, guarded, is_hurried=self.hurry is not None)

    def _before_tracing(self) -> None:
        if self.hurry:
            self.hurry.before_tracing()

    def guarded(self) -> Exported:
        """A program that keeps the example's side of each branch, and forbids the other.

        That is only for branches on masks and ids, which tell how a model is used and not what it
        meets, and only in a library's code, which the user has no way to rewrite.
        """
        frozen = self._frozen if isinstance(self._export, NeedsValue) else None
        if frozen is None or not all(
            r.is_truth and r.is_in_library and r.is_on_masks for r in frozen
        ):
            raise NotApplicable
        exported = self._export_with(self.code, self._truths, frozen)
        if lines := ", ".join(dict.fromkeys(read.line for read in frozen)):
            self.reference.warn(
                f"The model branches on a tensor's value at {lines}, and always went the same way. "
                "The ONNX files raise an error for an input that would go the other."
            )
        return exported

    @cached_property
    def _survey(self) -> Decisions:
        """The decisions of the path that the first route takes.

        torch.export takes none that the user wrote for tracers, and a fault there must not cost it.
        """
        conceal = isinstance(self._plain_export, Exported)
        return Decisions(
            self.reference, self._probe, trace(self.reference, self._probe, conceal=conceal)
        )

    @cached_property
    def _decisions(self) -> Decisions:
        if not self._survey.base.concealed:
            return self._survey
        return Decisions(self.reference, self._probe, trace(self.reference, self._probe))

    @property
    def _trace(self) -> Trace:
        return self._decisions.base

    @property
    def _frozen(self) -> list[Read]:
        # Accounting for the sizes may show that values decide one more of them.
        reads = tuple(self._decisions.on_values())
        if reads not in self._verdicts:
            self._verdicts[reads] = self._frozen_among(self._decisions, reads)
        if not all(read.may_be_on_values for read in self._verdicts[reads]):
            self.key = None  # A job that reuses the graph would not find that out.
        return self._verdicts[reads]

    def exported(self) -> Exported:
        """torch.export's program.

        Raises:
            Refusal: It met a branch on values. The refusal names those that a trace cannot pass.
        """
        if isinstance(self._export, NeedsValue):
            self._refuse(self._frozen)
            if not self._trace.error:  # Then it is this route's limit, and no fault of the model's.
                where = ", ".join(self._export.places)
                raise Refusal(
                    "conversion_failed", f"torch.export cannot pass the branch at {where}."
                )
        if isinstance(self._export, Exception):
            raise self._export
        return self._export

    def standalone_program(self) -> ExportedProgram:
        """The same, for a format that has no other route, and leaves checking sizes to it."""
        if isinstance(self._export, Exported):
            self.probe_boundaries()
        if isinstance(self._export, Exception):
            raise self._export
        if self._export.effects.kept_loops:
            return self._unrolled.program
        if self._export.signature != self.signature:  # An axis was bounded since.
            del self._export, self._plain_export
            return self.standalone_program()
        return self._export.program

    @cached_property
    def _unrolled(self) -> Exported:
        answered = self._answerable if isinstance(self._plain_export, NeedsValue) else ()
        exported = self._export_with((), answered)
        self.probe_assumptions(exported)
        return exported if exported.signature == self.signature else self._export_with((), answered)

    def probe_assumptions(self, exported: Exported) -> None:
        """Call it again once the program is decomposed, which may add some."""
        self._probe_past(exported.assumptions(), self._probe, {})

    def probe_boundaries(self) -> None:
        """Probe wherever the model or an operator takes another path at another size.

        Raises:
            Refusal: At such a size the model branches on values.
        """
        if self.signature.axes and not self._probed_boundaries:
            self._probed_boundaries = True
            if isinstance(self._export, Exported):
                self.probe_assumptions(self._export)
            # torch.export has seen to the sizes that became numbers, whose search is slow.
            self._account_for_sizes(self._survey, numbers=not isinstance(self._export, Exported))
        self._refuse(self._frozen_elsewhere)

    @contextmanager
    def tracing(self) -> Iterator[Tensors]:
        """Give inputs to an exporter that traces, and refuse its trace if that froze a value."""
        if self._is_beaten_by_a_probe():
            raise NotApplicable
        self._account_for_trace()
        recorder, inputs = Recorder(), self.tracing_inputs()
        with State(self.flat.model), recorder.watching(self.flat):
            yield inputs
        # A model may take another path when it sees that it is exported to ONNX.
        decisions = Decisions(self.reference, self._probe, self._trace, recorder.tape)
        known = {read.site for read in self._trace.tape.reads}
        self._account_for_sizes(decisions)
        self._refuse(self._frozen_among(decisions, decisions.on_values(known)))
        self._refuse(self._frozen_elsewhere)

    def _is_beaten_by_a_probe(self) -> bool:
        """Whether a trace is wrong too, where the program was. Accounting for one takes long."""
        if not (isinstance(self._export, Exported) and self._export.derived) or self._trace.error:
            return False
        has_own_path = any("is_in_onnx_export" in code.co_names for code in self.code)
        return not (has_own_path or holds_on_probes(self.reference, self._trace.module))

    def trace(self) -> Any:
        """The traced module.

        Raises:
            Refusal: The trace froze a value.
        """
        self._account_for_trace()
        if self._trace.error:
            raise self._trace.error
        return self._trace.module

    def _account_for_trace(self) -> None:
        self._before_tracing()
        self.probe_boundaries()
        self._account_for_sizes(self._decisions)
        self._refuse([*self._frozen, *self._frozen_elsewhere])

    def _account_for_sizes(self, decisions: Decisions, *, numbers: bool = True) -> None:
        if not self.signature.axes:
            return
        # torch.export has seen the checks, which are most of what a model reads.
        with_checks = not isinstance(self._plain_export, Exported)
        later = {read.site for read in decisions.reads if not (numbers or read.is_truth)}
        self._assume(decisions, self._probe, {}, with_checks=with_checks, later=later)
        while len(self._followed) < _MOST_OTHER_PATHS and (path := self._next_path()):
            self._follow(decisions.base, *path, later)

    def _next_path(self) -> tuple[Boundary, Probe] | None:
        for boundary in self.reference.boundaries:
            probe = self.reference.beyond(boundary) if boundary.in_python else None
            if probe and probe not in self._followed:
                return boundary, probe
        return None

    def _follow(self, first: Trace, boundary: Boundary, probe: Probe, later: set[Any]) -> None:
        """Account for the decisions behind a branch, of which the first trace saw nothing."""
        self._followed.append(probe)
        # A program from rewritten code may well pass a probe that its trace fails.
        is_alike = not (isinstance(self._export, Exported) and self._export.effects.any)
        if (
            is_alike
            and not first.error
            and not holds_on_probes(self.reference, first.module, probe)
        ):
            return  # This probe already rejects a graph that keeps one side.
        self.reference.note_harmless(boundary)
        other = trace(self.reference, probe, conceal=first.concealed)
        decisions, known = Decisions(self.reference, probe, other), set(self._sites)
        pinned = {axis: probe.sizes[axis] for axis in (boundary.axis, *boundary.others)}
        self._assume(decisions, probe, pinned, with_checks=True, later=later)
        if frozen := self._frozen_by(decisions, self._unaccepted(decisions.on_values(known))):
            self._frozen_elsewhere += frozen
            self.key = None  # A job that reuses the graph would not look here.

    def _assume(
        self, decisions: Decisions, at: Probe, pinned: Sizes, *, with_checks: bool, later: set[Any]
    ) -> None:
        assumptions = decisions.on_sizes(self._sites | later, with_checks=with_checks)
        self._sites |= {read.site for read in decisions.reads} - later
        if decisions.compares_with_weights:
            self.key = None  # The next step's boundaries may lie elsewhere.
        self._probe_past(assumptions, at, pinned)

    def _probe_past(self, assumptions: Sequence[Assumption], at: Probe, pinned: Sizes) -> None:
        if assumptions:
            with self.progress.interlude("validate"):
                self.reference.cover(find_boundaries(assumptions, self.signature, at.sizes, pinned))

    def _is_accepted(self, read: Read) -> bool:
        return any(map(read.is_at, self.options.accept_branches))

    def _unaccepted(self, reads: Sequence[Read]) -> list[Read]:
        return [read for read in reads if not self._is_accepted(read)]

    def _frozen_among(self, decisions: Decisions, reads: Sequence[Read]) -> list[Read]:
        reads = self._unaccepted(reads)
        # If torch.export needed none of these values, they serve a log or a short cut at most.
        plain = self._plain_export if reads else None
        if isinstance(plain, Exported) and not plain.computes_on_values():
            return []
        return self._frozen_by(decisions, reads)

    def _frozen_by(self, decisions: Decisions, reads: Sequence[Read]) -> list[Read]:
        frozen = decisions.frozen(reads)
        if decisions.needs_selection and not frozen:
            self.reference.warn(
                "The model has a short cut for when it selects nothing at all "
                f"({decisions.needs_selection[0].line}), which a trace cannot keep. For such an "
                "input the artifacts may raise an error, where the model returns empty outputs."
            )
        return frozen

    def _refuse(self, frozen: Sequence[Read]) -> None:
        if not frozen:
            return
        places = list(dict.fromkeys(read.line for read in frozen))
        cures = ", or make the model one that torch.jit.script compiles"
        if self._could_be_accepted:
            lines = ", ".join(f'"{line}"' for line in (*self.options.accept_branches, *places))
            cures += (
                ". If the example's side is right for every input that you will give it, pass "
                f"accept_branches=[{lines}]"
            )
        frames = [
            traceback.FrameSummary(code.co_filename, line, code.co_name)
            for depth, (code, line) in enumerate(frozen[0].stack)
            if origin(code.co_filename) == "user" or not depth
        ]
        source = "".join(traceback.format_list(frames[::-1]))
        raise NeedsValue(self.flat.method, places, source, cures)

    @cached_property
    def _could_be_accepted(self) -> bool:
        return holds_on_probes(self.reference, self._trace.module)
