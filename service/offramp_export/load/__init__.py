"""From a snapshot to a live model with its inputs."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from offramp.errors import SnapshotError
from offramp.snapshot.format import samples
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
from offramp.snapshot.rebuild.rerun import rerun
from offramp_export.journal import Journal
from offramp_export.load.factory import from_factory
from offramp_export.load.library import from_transformers
from offramp_export.trainer import Trainer
from offramp_export.workspace import JobConfig, to_json


def build(
    folder: Path, description: Description, config: JobConfig, journal: Journal
) -> tuple[nn.Module, Inputs, Trainer]:
    trainer = Trainer(description.versions)
    match description.architecture:
        case Captured():
            rebuilt = rebuild(folder, description)
            # Should this process crash, the worker quotes the user's lines from here.
            (journal.workspace.output / "sources.json").write_bytes(to_json(rebuilt.sources))
            model, inputs = rebuilt.model, rebuilt.inputs
            trainer = replace(
                trainer,
                replaced=description.replaced,
                patches=rebuilt.patches,
                global_hooks=rebuilt.global_hooks,
                surroundings=rebuilt.surroundings,
                rerun=partial(rerun, folder, journal.workspace.scratch),
            )
        case Factory() as factory:
            model = from_factory(factory, load_state_dict(folder / WEIGHTS), config)
            inputs = read_inputs(folder, description)
        case Transformers() as named:
            model = from_transformers(named, load_state_dict(folder / WEIGHTS), journal)
            inputs = read_inputs(folder, description)
        case None:
            raise SnapshotError("The snapshot holds weights alone, so there is nothing to export.")
    return model, inputs, replace(trainer, recorded=samples.read(folder, description, inputs))
