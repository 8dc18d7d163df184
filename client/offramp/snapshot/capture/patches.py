"""Finds what the trainer has changed in libraries: patched functions, and hooks on all modules."""

from __future__ import annotations

import functools
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_internals

from offramp.snapshot import accelerators
from offramp.snapshot.capture import lightning
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.origin import (
    import_path,
    is_importable,
    is_imported,
    is_user_module,
    package_of,
)

Patch = tuple[Any, str, Any]
"""A module or a class, one of its names, and the value that this has in the trainer."""

_TORCH = (nn.functional, torch, torch.Tensor, torch.linalg, torch.fft, torch.special)
_NOT_COMPUTING = frozenset({"__repr__", "__str__", "__format__", "__reduce_ex__", "__deepcopy__"})
_WRAPPERS = (functools.partial, functools.partialmethod)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
_found: dict[int, tuple[list[Any], list[Patch]]] = {}


def patches(library_classes: Iterable[type], reach: Reach) -> list[Patch]:
    """In the modules that the model is made of, their files, and the parts of torch they name."""
    classes = [
        cls
        for cls in library_classes
        if issubclass(cls, nn.Module) and is_importable(cls) and not lightning.is_base(cls)
    ]
    homes = list(dict.fromkeys(sys.modules[cls.__module__] for cls in classes))
    found = [patch for owner in (*classes, *homes) for patch in _patches_in(owner)]
    for owner in _TORCH:
        for patch in _patches_in(owner):
            name = patch[1]
            # Scripts also patch `torch.load` and the like, which the worker needs as they are.
            is_used = reach.needs(name) or any(
                name in _names_used(h) for h in (nn.functional, *homes)
            )
            if is_used and name not in _NOT_COMPUTING:
                found.append(patch)
    return found


def global_hooks() -> list[tuple[bool, bool, Any]]:
    """Each hook on all modules, after whether it runs before `forward` and takes keywords."""
    with_kwargs = getattr(module_internals, "_global_forward_hooks_with_kwargs", {})
    hooks = [(True, False, hook) for hook in module_internals._global_forward_pre_hooks.values()]
    after = module_internals._global_forward_hooks.items()
    return hooks + [(False, key in with_kwargs, hook) for key, hook in after]


def _patches_in(owner: Any) -> list[Patch]:
    """torch alone has thousands of names, so they are judged again only after a change."""
    values, known = list(vars(owner).values()), _found.get(id(owner))
    if (
        known is None
        or len(known[0]) != len(values)
        or not all(map(operator.is_, known[0], values))
    ):
        found = [(owner, k, v) for k, v in vars(owner).items() if _is_patch(owner, k, v)]
        known = _found[id(owner)] = values, found
    return known[1]


def _is_patch(owner: Any, name: str, value: Any) -> bool:
    """There is no untouched library to compare with, so a few of its own aliases count too."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    if accelerators.is_theirs(value):
        return False
    kind = type(value)
    if kind is types.FunctionType and is_user_module(value.__globals__.get("__name__")):
        return is_imported(value.__globals__)
    if issubclass(kind, _WRAPPERS):
        return _is_patch(owner, "", value.func)
    if kind is types.MethodType:
        return _is_patch(owner, "", value.__func__)
    if kind not in _FUNCTIONS:
        is_object = callable(value) and not issubclass(kind, type)
        return is_object and (is_user_module(kind.__module__) or issubclass(kind, nn.Module))
    package = _home_of(value).partition(".")[0]
    if package in ("torch", _package(owner)):
        return _is_alias(owner, name, value) and (
            kind is not types.FunctionType or _is_found(value)
        )
    # In a model's own library, another one patches in GPU kernels that compute the same.
    return owner in _TORCH and package not in sys.stdlib_module_names


def _is_alias(owner: Any, name: str, function: Any) -> bool:
    """Whether it goes by another name, and not just as `linalg_norm` does for `linalg.norm`."""
    home = function.__qualname__.rpartition(".")[0] if type(function) is types.FunctionType else ""
    if home and isinstance(owner, type) and home not in (c.__qualname__ for c in owner.__mro__):
        return True  # Another class's method.
    own = function.__name__.removeprefix(f"{owner.__name__.rpartition('.')[2]}_")
    is_internal = name.startswith("_") or (owner is nn.Module and name == "forward")
    return not is_internal and own.replace("_", "") != name.replace("_", "")


def _home_of(function: Any) -> str:
    if type(function) is types.FunctionType:
        return str(function.__globals__.get("__name__"))
    return str(
        getattr(function, "__module__", None) or package_of(getattr(function, "__objclass__", None))
    )


def _is_found(function: types.FunctionType) -> bool:
    """Whether it has a name of its own. A library's anonymous wrappers are not patches."""
    return import_path(function) is not None


def _package(owner: Any) -> str:
    return package_of(owner) if isinstance(owner, type) else owner.__name__.partition(".")[0]


@functools.cache
def _names_used(module: types.ModuleType) -> frozenset[str]:
    functions = (value for value in vars(module).values() if type(value) is types.FunctionType)
    return frozenset(name for each in functions for name in each.__code__.co_names)
