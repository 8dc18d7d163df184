"""What `Exporter.check()` found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from offramp.errors import ExportFailed
from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.format import held_out
from offramp.snapshot.format.description import EXTRAS, is_sample_file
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
        tensors: The state dict by key; the tensors of recorded calls, as `sample N inputs M` and
            `sample N outputs M`; an evaluation's file as `sample evaluation`; and others (a
            written example, plain attributes) as `extra N`.
        withheld: The variables whose values the model holds, and which stay behind as secrets.
    """

    status: JobStatus
    source_files: tuple[str, ...] = ()
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)
    withheld: tuple[str, ...] = ()

    def __str__(self) -> str:
        total = sum(tensor.size for tensor in self.tensors.values())
        largest = sorted(self.tensors.items(), key=lambda item: -item[1].size)[:_LARGEST_SHOWN]
        lines = [
            f"Check {self.status.state.lower()}.",
            *([f"Proof: {self.status.proof}."] if self.status.proof else []),
            *(f"Warning: {warning}" for warning in self.status.warnings),
            f"Source files that leave this machine ({len(self.source_files)}):",
            *(f"  {file}" for file in self.source_files),
            *(f"The value of {name} is in the model, and stays behind." for name in self.withheld),
            f"Tensors that leave this machine ({len(self.tensors)}, {total:,} bytes in all):",
            *(_line(key, tensor) for key, tensor in largest),
        ]
        if len(self.tensors) > len(largest):
            lines.append(f"  and {len(self.tensors) - len(largest)} smaller ones")
        if any(key.startswith("extra ") for key, _ in largest):
            lines.append("The extra ones are inputs, and tensors outside the state dict.")
        if samples := {k: t for k, t in self.tensors.items() if k.startswith("sample ")}:
            lines += [
                "Among them, your data and the model's outputs, which are never published:",
                *(_line(key, tensor) for key, tensor in samples.items()),
            ]
        return "\n".join(lines)


def report(status: JobStatus, plan: Plan | None) -> CheckReport:
    """Raises `ExportFailed` unless the dry run succeeded, or this rank had no part in it."""
    if plan is None and status.state is JobState.SKIPPED:
        return CheckReport(status)
    if plan is None or status.state is not JobState.SUCCEEDED:
        raise ExportFailed(status)
    tensors = {
        _label(name, key): TensorInfo(DTYPES[entry.dtype][0], entry.shape, entry.size)
        for name, file in plan.tensor_files.items()
        for key, entry in file.header.entries.items()
    }
    if size := len(plan.blobs.get(held_out.FILE, b"")):
        tensors["sample evaluation"] = TensorInfo("uint8", (size,), size)
    return CheckReport(status, plan.source_files, tensors, plan.withheld)


def _line(key: str, tensor: TensorInfo) -> str:
    return f"  {key}  {tensor.dtype} {list(tensor.shape)}  {tensor.size:,} bytes"


def _label(file: str, key: str) -> str:
    if is_sample_file(file):
        return f"{file.removesuffix('.safetensors').replace('-', ' ')} {key}"
    return f"extra {key}" if file == EXTRAS else key
