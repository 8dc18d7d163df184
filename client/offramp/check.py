"""What `Exporter.check()` found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from offramp.status import JobStatus

_LARGEST_SHOWN = 10


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: tuple[int, ...]
    size: int
    """In bytes."""


@dataclass(frozen=True)
class CheckReport:
    """The dry run's status, and what every `submit()` of this model sends. Print it."""

    status: JobStatus
    source_files: tuple[str, ...] = ()
    """Whose text leaves the machine, whole."""
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)
    """The state dict by key, and other tensors (inputs, plain attributes) as `extra N`."""

    def __str__(self) -> str:
        total = sum(tensor.size for tensor in self.tensors.values())
        largest = sorted(self.tensors.items(), key=lambda item: -item[1].size)[:_LARGEST_SHOWN]
        lines = [
            f"Check {self.status.state.lower()}.",
            *(f"Warning: {warning}" for warning in self.status.warnings),
            f"Source files that leave this machine ({len(self.source_files)}):",
            *(f"  {file}" for file in self.source_files),
            f"Tensors that leave this machine ({len(self.tensors)}, {total:,} bytes in all):",
            *(f"  {key}  {t.dtype} {list(t.shape)}  {t.size:,} bytes" for key, t in largest),
        ]
        if len(self.tensors) > len(largest):
            lines.append(f"  and {len(self.tensors) - len(largest)} smaller ones")
        if any(key.startswith("extra ") for key, _ in largest):
            lines.append("The extra ones are inputs, and tensors outside the state dict.")
        return "\n".join(lines)
