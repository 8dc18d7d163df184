"""From a snapshot to a live model with its inputs."""

from __future__ import annotations

from dataclasses import replace

from offramp.errors import SnapshotError
from offramp.snapshot.format import held_out, samples
from offramp.snapshot.format.description import (
    FILES,
    WEIGHTS,
    Captured,
    Description,
    Factory,
    Transformers,
)
from offramp.snapshot.format.inputs import read_inputs
from offramp.snapshot.format.tensors import load_state_dict
from offramp.snapshot.rebuild import rebuild
from offramp_export.load.factory import from_factory
from offramp_export.load.library import from_transformers
from offramp_export.request import Request, Trainer
from offramp_export.workspace import JobConfig, Workspace, to_json


def load(workspace: Workspace, description: Description, config: JobConfig) -> Request:
    folder, warnings = workspace.snapshot, list[str]()
    trainer = Trainer(
        description.versions,
        unrecorded=description.unrecorded,
        lineage=description.lineage,
        replaced=description.replaced,
    )
    match description.architecture:
        case Captured():
            rebuilt = rebuild(folder, description)
            # Should this process crash, the worker quotes the user's lines from here.
            (workspace.output / "sources.json").write_bytes(to_json(rebuilt.sources))
            model, inputs = rebuilt.model, rebuilt.inputs
            trainer = replace(
                trainer,
                patches=rebuilt.patches,
                unpatched=rebuilt.unpatched,
                global_hooks=rebuilt.global_hooks,
            )
        case Factory() as factory:
            inputs = read_inputs(folder, description)
            model = from_factory(factory, load_state_dict(folder / WEIGHTS), config, inputs)
        case Transformers() as named:
            model, warnings = from_transformers(named, load_state_dict(folder / WEIGHTS))
            inputs = read_inputs(folder, description)
        case None:
            raise SnapshotError("The snapshot holds weights alone, so there is nothing to export.")
    return Request(
        model,
        inputs,
        description.options,
        workspace.scratch,
        workspace.graphs,
        workspace.new_graph,
        replace(trainer, recorded=samples.read(folder, description, inputs)),
        config,
        {name: folder / FILES / name for name in description.files},
        warnings,
        folder / WEIGHTS,
        folder / held_out.FILE if inputs.score else None,
    )
