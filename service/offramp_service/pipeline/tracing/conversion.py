"""One model's conversion: the traces of it that all formats share, each made once."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from offramp.snapshot.options import Options
from offramp.snapshot.origin import origin
from offramp_service.pipeline.internals import Assumption
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.flat import FlatModel
from offramp_service.pipeline.model.signature import Signature, Tensors
from offramp_service.pipeline.refusal import place
from offramp_service.pipeline.reuse.key import GraphKey
from offramp_service.pipeline.tracing.exported import Exported, export, value_dependent
from offramp_service.pipeline.tracing.taint import TaintTracker
from offramp_service.pipeline.validation.reference import Reference, copies
from offramp_service.pipeline.validation.sizes import Boundary, find_boundaries


@dataclass
class Conversion:
    reference: Reference
    options: Options
    key: GraphKey | None
    """Equal for two jobs whose graphs can differ only in their weights."""
    journal: Journal
    _probed_boundaries: bool = False

    @property
    def flat(self) -> FlatModel:
        return self.reference.flat

    @property
    def signature(self) -> Signature:
        return self.reference.signature

    def tracing_inputs(self) -> Tensors:
        return copies(self.reference.for_tracing().inputs)

    @cached_property
    def _export(self) -> Exported | Exception:
        try:
            return export(self.flat, self.signature, self.tracing_inputs())
        except Exception as error:
            return error

    def exported(self) -> Exported:
        if isinstance(self._export, Exception):
            raise self._export
        return self._export

    def probe_boundaries(self, *, again: bool = False) -> None:
        """Probe where torch.export's assumptions end. A trace makes the same ones, silently."""
        if self.signature.axes and (again or not self._probed_boundaries):
            self._probed_boundaries = True
            if isinstance(self._export, Exported):
                self._probe_past(self._export.assumptions())

    def recall(self, boundaries: Sequence[Boundary]) -> None:
        """Probe the boundaries that an earlier job with the same key found."""
        self._probed_boundaries = True
        with self.journal.interlude("validate"):
            self.reference.cover(boundaries)

    def _probe_past(self, assumptions: Sequence[Assumption]) -> None:
        if not assumptions:
            return
        with self.journal.interlude("validate"):
            traced = self.reference.for_tracing().sizes
            self.reference.cover(find_boundaries(assumptions, self.signature, traced))

    @contextmanager
    def tracing(self) -> Iterator[Tensors]:
        """Give inputs to trace with, and refuse the trace if it fixed one of their values."""
        self.probe_boundaries()
        tracker = TaintTracker(self.reference.for_tracing().sizes)
        with self.flat.watched_by(tracker):
            yield self.tracing_inputs()
        if tracker.escape and (
            isinstance(self._export, Exception) or self._export.computes_on_values()
        ):
            model_frames = _after_last(tracker.escape, "outputs_by_path")
            lines = traceback.format_list([f for f in model_frames if origin(f.filename) == "user"])
            raise value_dependent(self.flat.method, place(model_frames), "".join(lines))
        self._probe_past(tracker.assumptions)

    def trace(self) -> Any:
        with self.tracing() as inputs:
            return torch.jit.trace(self.flat, inputs, check_trace=False)


def _after_last(frames: list[traceback.FrameSummary], name: str) -> list[traceback.FrameSummary]:
    return frames[max(index for index, frame in enumerate(frames) if frame.name == name) :]
