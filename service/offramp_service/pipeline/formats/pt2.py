"""`model.pt2`. The program itself checks the shapes of its inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from offramp.snapshot.nesting import map_tensors
from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.internals import drop_assumptions
from offramp_service.pipeline.model.flat import as_tuple, plain
from offramp_service.pipeline.validation.artifact import Runner


class Pt2(Format):
    file = "model.pt2"
    stage = "trace"

    def routes(self) -> Mapping[str, Route]:
        return {"export": self._export, "export-relaxed": self._relaxed}

    def _export(self, path: Path) -> None:
        program = self.conversion.standalone_program()
        # The file keeps its example, which may be a batch of the user's data.
        program.example_inputs = map_tensors(program.example_inputs, torch.zeros_like)
        torch.export.save(program, path)

    def _relaxed(self, path: Path) -> None:
        """A program rejects sizes that its graph handles, such as a batch of 1 in attention."""
        drop_assumptions(self.conversion.standalone_program())
        self._export(path)

    def load(self, path: Path) -> Runner:
        module = torch.export.load(path).module()
        return lambda inputs: as_tuple(module(*map(plain, inputs)))
