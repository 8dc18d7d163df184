"""Rebuilds a snapshot and runs its example in a new process, in which sets have another order."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor

from offramp.snapshot.format import samples
from offramp.snapshot.format.description import DESCRIPTION, Description
from offramp.snapshot.nesting import leaves
from offramp.snapshot.rebuild import rebuild


def rerun(snapshot: Path, scratch: Path, hash_seed: int) -> list[Tensor] | None:
    """The example's output tensors, or None if that process fails."""
    result = scratch / "rerun.pt"
    command = [sys.executable, "-P", "-m", __name__, str(snapshot), str(result)]
    variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    if subprocess.run(command, env=variables, capture_output=True).returncode:
        return None
    outputs: list[Tensor] = torch.load(result, weights_only=True)
    return outputs


def _main(snapshot: Path, result: Path) -> None:
    description = Description.decode((snapshot / DESCRIPTION).read_bytes())
    rebuilt = rebuild(snapshot, description)
    args, kwargs = rebuilt.inputs.args, rebuilt.inputs.kwargs
    if not (args or kwargs):
        args, kwargs = samples.read(snapshot, description, rebuilt.inputs)[0].call
    model, method = rebuilt.model.eval(), description.options.method
    with torch.no_grad():
        outputs = (model if method == "forward" else getattr(model, method))(*args, **kwargs)
    tensors = (leaf for _, leaf in leaves(outputs) if isinstance(leaf, Tensor))
    torch.save([tensor.as_subclass(Tensor).clone() for tensor in tensors], result)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]))
