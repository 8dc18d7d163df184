"""`model.pt`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from offramp_service.pipeline.capture.scripted import around_trace, compiled
from offramp_service.pipeline.flat import as_tuple
from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.signature import Tensors
from offramp_service.pipeline.validation.judge import Runner


class TorchScript(Format):
    name = "torchscript"
    file = "model.pt"
    stage = "trace"

    def routes(self) -> Mapping[str, Route]:
        return {"trace": self._trace, "script": self._script}

    def _trace(self, path: Path) -> None:
        traced = self.subject.trace()
        torch.jit.save(around_trace(traced, self.subject.signature, guarded=True), path)

    def _script(self, path: Path) -> None:
        subject = self.subject
        paths = subject.reference.output_paths
        torch.jit.save(compiled(subject.flat, subject.signature, paths, guarded=True), path)

    def load(self, path: Path) -> Runner:
        module = torch.jit.load(path)

        def run(inputs: Tensors) -> Tensors:
            # Otherwise the executor profiles and recompiles, at a cost of seconds for no result.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return as_tuple(module(*inputs))

        return run
