"""Rebuilds a captured model from its snapshot.

This runs the submitter's code and puts their modules into `sys.modules`, so it belongs in a
disposable process. A pickle names the functions of `makers`, `absent`, `plain` and `lightning`:
their names and arguments are part of the snapshot format.
"""

from __future__ import annotations

import functools
import inspect
import pickle
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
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
    patches: Sequence[tuple[Any, str, Any]] = ()
    """What the trainer had put into libraries, and this process now has too: owner, name, value."""
    global_hooks: Sequence[tuple[bool, bool, Any]] = ()
    """Not installed. Each comes after whether it runs before `forward` and takes keywords."""
    unpatched: Sequence[tuple[Any, str, Any]] = ()
    """What the `patches` have taken the place of."""


def rebuild(folder: Path, description: Description) -> Rebuilt:
    """Rebuild the model of an assembled snapshot, over a private mapping of its tensors."""
    _check_python(description.versions.get("python", "unknown"))
    weights = load_tensors(folder / WEIGHTS)
    extras = load_tensors(folder / EXTRAS) if (folder / EXTRAS).exists() else {}
    with (folder / CODE).open("rb") as file, makers.loading(weights, extras), absent.tolerated():
        try:
            texts, unimported = pickle.load(file)
            sources.install(texts, unimported)
            unpickler = makers.Unpickler(file)
            model, inputs, extra_states, default_dtype = unpickler.load()
            patches = unpickler.load()
            hooks = []
            with suppress(EOFError):  # The first release wrote no more.
                hooks = unpickler.load()
        except OfframpError:
            raise
        except Exception as error:
            raise RebuildError(
                "rebuild_failed",
                f"The model could not be rebuilt: {type(error).__name__}: {error}.",
            ) from error
    absent.require(model)
    patches = [patch for patch in patches if _changes_something(*patch)]
    found = ((owner, name, inspect.getattr_static(owner, name, None)) for owner, name, _ in patches)
    unpatched = [each for each in found if each[2] is not None]
    for owner, name, value in patches:
        if not absent.is_absent(value):  # The caller reports those.
            setattr(owner, name, value)
    for prefix, state in extra_states.items():
        model.get_submodule(prefix.removesuffix(".")).set_extra_state(state)
    torch.set_default_dtype(default_dtype)
    _register_output_recorders(model)
    return Rebuilt(model, Inputs.of_fields(inputs), texts, patches, hooks, unpatched)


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


def _changes_something(owner: Any, name: str, value: Any) -> bool:
    if absent.is_absent(owner):
        return False
    present = vars(owner).get(name)
    if absent.is_absent(value):  # Unless it is the library's own alias, in another version.
        return "the package 'torch'" not in value._absence[1]
    # Libraries hold partials and activation modules of their own, which arrive here as copies.
    is_stateless = isinstance(value, nn.Module) and not value.state_dict()
    if is_stateless or isinstance(value, functools.partial | functools.partialmethod):
        return repr(present) != repr(value)
    return present is not value


def _register_output_recorders(model: nn.Module) -> None:
    """Transformers does this in `__init__`. Without it, `hidden_states` come back as None."""
    registry = getattr(sys.modules.get("transformers.modeling_utils"), "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        for module in model.modules():
            if hasattr(type(module), "_can_record_outputs"):
                # Its older versions keep a plain dict, by class.
                key = str(type(module)) if type(registry) is dict else module
                registry[key] = module._can_record_outputs
