"""A healthy model on its way to the formats, and the captures of it that they share."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from offramp.snapshot.options import Options
from offramp_service.pipeline.capture.exported import Exported, export, value_dependent
from offramp_service.pipeline.capture.watch import Watch
from offramp_service.pipeline.flat import Flat
from offramp_service.pipeline.internals import Assumption
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.refusal import origin, place
from offramp_service.pipeline.signature import Signature, Tensors
from offramp_service.pipeline.validation.reference import Reference, copies
from offramp_service.pipeline.validation.sizes import Edge, find_edges


@dataclass
class Subject:
    reference: Reference
    options: Options
    key: str | None
    """Equal for two jobs whose graphs can differ only in their weights."""
    journal: Journal
    _surveyed: bool = False

    @property
    def flat(self) -> Flat:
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

    def survey(self, *, again: bool = False) -> None:
        """Probe where torch.export's assumptions end. A trace makes the same ones, silently."""
        if self.signature.axes and (again or not self._surveyed):
            self._surveyed = True
            if isinstance(self._export, Exported):
                self._probe_past(self._export.assumptions())

    def recall(self, edges: Sequence[Edge]) -> None:
        """Take the survey from an earlier job with the same key."""
        self._surveyed = True
        with self.journal.interlude("validate"):
            self.reference.cover(edges)

    def _probe_past(self, assumptions: Sequence[Assumption]) -> None:
        if not assumptions:
            return
        with self.journal.interlude("validate"):
            traced = self.reference.for_tracing().sizes
            self.reference.cover(find_edges(assumptions, self.signature, traced))

    @contextmanager
    def tracing(self) -> Iterator[Tensors]:
        """Give inputs to trace with, and refuse the trace if it fixed one of their values."""
        self.survey()
        watch = Watch(self.reference.for_tracing().sizes)
        with self.flat.watched_by(watch):
            yield self.tracing_inputs()
        if watch.escape and (
            isinstance(self._export, Exception) or self._export.computes_on_values()
        ):
            model_frames = _after_last(watch.escape, "outputs_by_path")
            lines = traceback.format_list([f for f in model_frames if origin(f.filename) == "user"])
            raise value_dependent(self.flat.method, place(model_frames), "".join(lines))
        self._probe_past(watch.assumptions)

    def trace(self) -> Any:
        with self.tracing() as inputs:
            return torch.jit.trace(self.flat, inputs, check_trace=False)


def _after_last(frames: list[traceback.FrameSummary], name: str) -> list[traceback.FrameSummary]:
    return frames[max(index for index, frame in enumerate(frames) if frame.name == name) :]
