"""What a snapshot tells of the trainer, beyond the model itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.format.surroundings import Surroundings
from offramp.snapshot.origin import version_of
from offramp.snapshot.packages import release

_NOT_THE_MODELS = ("python", "offramp")


@dataclass(frozen=True)
class Trainer:
    versions: Mapping[str, str] = field(default_factory=dict)
    recorded: Sequence[RecordedCall] = ()
    patches: Sequence[tuple[Any, str, Any]] = ()
    global_hooks: Sequence[tuple[bool, bool, Any]] = ()
    surroundings: Surroundings | None = None
    """None if the model was not captured, or was by the first release."""
    replaced: Mapping[str, str] = field(default_factory=dict)
    rerun: Callable[[int], Sequence[Tensor] | None] | None = None
    """Gives the example's outputs from a new process with this hash seed, if that works."""

    def worker_versions(self) -> dict[str, str]:
        """Of those of the trainer's libraries that the model has loaded here."""
        found = {name: version_of(name) for name in self.versions if name not in _NOT_THE_MODELS}
        return {name: version for name, version in found.items() if version}

    def differing_libraries(self) -> dict[str, str]:
        """A sentence for each."""
        return {
            name: f"The trainer has {name} {self.versions[name]} and the worker has {ours}."
            for name, ours in self.worker_versions().items()
            if release(ours) != release(self.versions[name])
        }

    def patch_names(self) -> list[str]:
        return [f"{owner.__name__}.{name}" for owner, name, _ in self.patches]
