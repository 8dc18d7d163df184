"""`model.pt2`. The program itself checks the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.internals import drop_assumptions
from offramp_service.pipeline.model.flat import as_tuple
from offramp_service.pipeline.validation.artifact import Runner


class Pt2(Format):
    name = "pt2"
    file = "model.pt2"
    stage = "trace"

    def routes(self) -> Mapping[str, Route]:
        return {"export": self._export, "export-relaxed": self._relaxed}

    def _export(self, path: Path) -> None:
        self.conversion.probe_boundaries()
        torch.export.save(self.conversion.exported().program, path)

    def _relaxed(self, path: Path) -> None:
        """A program rejects sizes that its graph handles, such as a batch of 1 in attention."""
        drop_assumptions(self.conversion.exported().program)
        self._export(path)

    def load(self, path: Path) -> Runner:
        module = torch.export.load(path).module()
        return lambda inputs: as_tuple(module(*inputs))
