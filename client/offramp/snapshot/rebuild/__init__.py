"""Rebuilds a captured model from its snapshot.

This runs the submitter's code and puts their modules into `sys.modules`, so it belongs in a
disposable process. A pickle names the functions of `makers`, `absent` and `lightning`: their names
and arguments are part of the snapshot format.
"""

from __future__ import annotations

import pickle
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offramp.errors import OfframpError, RebuildError
from offramp.snapshot.format.description import CODE, EXTRAS, WEIGHTS, Description
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.tensors import load_tensors
from offramp.snapshot.rebuild import absent, makers, sources
from offramp.snapshot.rebuild.absent import Absent

__all__ = ["Absent", "Rebuilt", "rebuild"]


@dataclass(frozen=True)
class Rebuilt:
    model: nn.Module
    inputs: Inputs
    sources: dict[str, str]
    """The user's files by name. The text is empty where it was edited after training began."""


def rebuild(folder: Path, description: Description) -> Rebuilt:
    """Rebuild the model of an assembled snapshot, over a private mapping of its tensors."""
    _check_python(description.versions.get("python", "unknown"))
    weights = load_tensors(folder / WEIGHTS)
    extras = load_tensors(folder / EXTRAS) if (folder / EXTRAS).exists() else {}
    with (folder / CODE).open("rb") as file, makers.loading(weights, extras), absent.tolerated():
        try:
            texts, unimported = pickle.load(file)
            sources.install(texts, unimported)
            unpickler = _Unpickler(file)
            model, inputs, extra_states, default_dtype = unpickler.load()
            patches = unpickler.load()
        except OfframpError:
            raise
        except Exception as error:
            raise RebuildError(
                "rebuild_failed",
                f"The model could not be rebuilt: {type(error).__name__}: {error}. Check that the "
                "worker has the same versions of the model's libraries as the trainer "
                f"({', '.join(f'{name} {v}' for name, v in description.versions.items())}).",
            ) from error
    absent.require(model)
    for owner, name, value in patches:
        if not absent.is_absent(owner):
            setattr(owner, name, value)
    for prefix, state in extra_states.items():
        model.get_submodule(prefix.removesuffix(".")).set_extra_state(state)
    torch.set_default_dtype(default_dtype)
    _register_output_recorders(model)
    return Rebuilt(model, Inputs(**inputs), texts)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            return absent.missing_class(module, name, error)


def _check_python(theirs: str) -> None:
    """Bytecode of another minor version loads without complaint, and then crashes."""
    ours = platform.python_version()
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        raise RebuildError(
            "python_version",
            f"The model was captured under Python {theirs}, and the worker runs Python {ours}. "
            "Run a worker with the trainer's minor version, or name the architecture with "
            "`architecture=`.",
        )


def _register_output_recorders(model: nn.Module) -> None:
    """Transformers does this in `__init__`. Without it, `hidden_states` come back as None."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    registry = getattr(capturing, "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        for module in model.modules():
            if hasattr(type(module), "_can_record_outputs"):
                registry[module] = module._can_record_outputs
