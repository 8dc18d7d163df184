"""What `Exporter.check()` found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from offramp.remote.status import JobStatus
from offramp.snapshot.format.description import EXTRAS
from offramp.snapshot.format.tensorfile import DTYPES

if TYPE_CHECKING:
    from offramp.snapshot.take import Plan

_LARGEST_SHOWN = 10


@dataclass(frozen=True)
class TensorInfo:
    """One tensor of a snapshot: its `dtype`, its `shape`, and its `size` in bytes."""

    dtype: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class CheckReport:
    """What `Exporter.check` found, and what every snapshot of the model sends. Print it.

    Attributes:
        status: The dry run's final status, with its warnings.
        source_files: The files whose whole text leaves the machine.
        tensors: The state dict by key, and other tensors (inputs, plain attributes) as `extra N`.
    """

    status: JobStatus
    source_files: tuple[str, ...] = ()
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)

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


def report(status: JobStatus, plan: Plan) -> CheckReport:
    tensors = {
        f"extra {key}" if name == EXTRAS else key: TensorInfo(
            DTYPES[entry.dtype][0], entry.shape, entry.size
        )
        for name, file in plan.tensor_files.items()
        for key, entry in file.header.entries.items()
    }
    return CheckReport(status, plan.source_files, tensors)
