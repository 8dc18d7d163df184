"""What an export is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from offramp.snapshot.format.description import Lineage
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.options import Options
from offramp.snapshot.origin import version_of
from offramp.snapshot.packages import release
from offramp_export.workspace import JobConfig

_NOT_THE_MODELS = ("python", "offramp")


@dataclass(frozen=True)
class Trainer:
    """What a snapshot tells of the trainer, beyond the model itself."""

    versions: Mapping[str, str] = field(default_factory=dict)
    recorded: Sequence[RecordedCall] = ()
    unrecorded: str = ""
    """Why a call that it should have recorded is missing."""
    lineage: Lineage | None = None
    """None if the model needs no proof."""
    patches: Sequence[tuple[Any, str, Any]] = ()
    unpatched: Sequence[tuple[Any, str, Any]] = ()
    global_hooks: Sequence[tuple[bool, bool, Any]] = ()
    replaced: Mapping[str, str] = field(default_factory=dict)

    def worker_versions(self) -> dict[str, str]:
        """Of those of the trainer's libraries that the model has loaded here."""
        found = {name: version_of(name) for name in self.versions if name not in _NOT_THE_MODELS}
        return {name: version for name, version in found.items() if version}

    def differing_libraries(self) -> list[str]:
        """A sentence for each."""
        return [
            f"The trainer has {name} {self.versions[name]} and the worker has {ours}."
            for name, ours in self.worker_versions().items()
            if release(ours) != release(self.versions[name])
        ]


@dataclass(frozen=True)
class Request:
    model: nn.Module
    """The export changes it. A snapshot's has its weights mapped, and so read on demand."""
    inputs: Inputs
    options: Options
    scratch: Path
    graphs: Path
    """The folder of the graphs that the run has so far."""
    new_graphs: Path
    """The folder for those that it is to keep."""
    trainer: Trainer = field(default_factory=Trainer)
    config: JobConfig = field(default_factory=JobConfig)
    users_files: Mapping[str, Path] = field(default_factory=dict)
    """Those that are published beside the export's own."""
    warnings: Sequence[str] = ()
    """From loading the model."""
    weights: Path | None = None
    """The `weights.safetensors` that is published beside the export's files."""
    held_out: Path | None = None
    """The evaluation's batches."""
    part: str = ""
    """The one that it is for. The whole model has no name."""

    def for_part(self, name: str, options: Options) -> Request:
        own = self.inputs.parts.get(name, Inputs()) if name else self.inputs
        inputs = replace(
            own, prepare=self.inputs.prepare, accept_reduced=self.inputs.accept_reduced, parts={}
        )
        recorded = [call for call in self.trainer.recorded if call.sample.part == name]
        (scratch := self.scratch / f"part-{name}").mkdir(exist_ok=True)
        return replace(
            self,
            inputs=inputs,
            options=options,
            trainer=replace(self.trainer, recorded=recorded),
            scratch=scratch,
            part=name,
        )

    def split(self) -> list[Request]:
        """The whole model first, and then each part that the user named."""
        named = {"": self.options, **(self.options.parts or {})}
        return [self.for_part(name, options) for name, options in named.items()]

    def label(self, name: str) -> str:
        """A format's or a call's name among those of all parts."""
        return f"{self.part}/{name}" if self.part else name
