"""From a snapshot to a live model with its inputs."""

from __future__ import annotations

from pathlib import Path

import msgspec
from torch import nn

from offramp.errors import SnapshotError
from offramp.snapshot.format.description import (
    WEIGHTS,
    Captured,
    Description,
    Factory,
    Transformers,
)
from offramp.snapshot.format.inputs import Inputs, read_inputs
from offramp.snapshot.format.tensors import load_state_dict
from offramp.snapshot.rebuild import rebuild
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.architectures.factory import from_factory
from offramp_service.pipeline.model.architectures.library import from_transformers
from offramp_service.workspace import JobConfig


def build(
    folder: Path, description: Description, config: JobConfig, journal: Journal
) -> tuple[nn.Module, Inputs]:
    match description.architecture:
        case Captured():
            rebuilt = rebuild(folder, description)
            # Should this process crash, the worker quotes the user's lines from here.
            sources = journal.workspace.output / "sources.json"
            sources.write_bytes(msgspec.json.encode(rebuilt.sources))
            return rebuilt.model, rebuilt.inputs
        case Factory() as factory:
            model = from_factory(factory, load_state_dict(folder / WEIGHTS), config)
        case Transformers() as named:
            model = from_transformers(named, load_state_dict(folder / WEIGHTS), journal)
        case None:
            raise SnapshotError("The snapshot holds weights alone, so there is nothing to export.")
    return model, read_inputs(folder, description)
