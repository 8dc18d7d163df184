"""PyTorch's own runtimes, for TorchScript and for an exported program."""

from __future__ import annotations

from pathlib import Path

import torch

from offramp_export.model.flat import as_tuple, plain
from offramp_export.model.signature import Tensors
from offramp_export.reference.artifact import Runner


def open_torchscript(path: Path) -> Runner:
    module = torch.jit.load(path)

    def run(inputs: Tensors) -> Tensors:
        # Otherwise the executor profiles and recompiles, at a cost of seconds for no result.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return as_tuple(module(*map(plain, inputs)))

    return run


def open_program(path: Path) -> Runner:
    module = torch.export.load(path).module()
    return lambda inputs: as_tuple(module(*map(plain, inputs)))
