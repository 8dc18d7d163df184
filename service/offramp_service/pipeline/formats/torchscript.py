"""`model.pt`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.model.flat import as_tuple, plain
from offramp_service.pipeline.model.signature import Tensors
from offramp_service.pipeline.tracing.caches import caches_used
from offramp_service.pipeline.tracing.scripted import around_trace, compiled
from offramp_service.pipeline.validation.artifact import Runner


class TorchScript(Format):
    file = "model.pt"
    stage = "trace"

    def routes(self) -> Mapping[str, Route]:
        return {"trace": self._trace, "script": self._script}

    def _trace(self, path: Path) -> None:
        traced = self.conversion.trace()
        torch.jit.save(around_trace(traced, self.conversion.signature, guarded=True), path)

    def _script(self, path: Path) -> None:
        conversion = self.conversion
        paths = conversion.reference.output_paths
        # The compiler learns an attribute's type from its value, which an unused cache lacks.
        with caches_used(conversion.reference):
            module = compiled(conversion.flat, conversion.signature, paths, guarded=True)
            torch.jit.save(module, path)

    def load(self, path: Path) -> Runner:
        module = torch.jit.load(path)

        def run(inputs: Tensors) -> Tensors:
            # Otherwise the executor profiles and recompiles, at a cost of seconds for no result.
            with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
                return as_tuple(module(*map(plain, inputs)))

        return run
