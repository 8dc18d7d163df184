"""The functions that a captured model's pickle calls as it loads."""

from __future__ import annotations

import builtins
import enum
import functools
import importlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from typing import Any

import torch
from torch import nn

from offramp.errors import SnapshotError
from offramp.snapshot.format import tree
from offramp.snapshot.rebuild import absent

Tensors = Mapping[str, torch.Tensor]

_tensors: ContextVar[tuple[Tensors, Tensors]] = ContextVar("tensors")


@contextmanager
def loading(weights: Tensors, extras: Tensors) -> Iterator[None]:
    token = _tensors.set((weights, extras))
    try:
        yield
    finally:
        _tensors.reset(token)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            return absent.missing_class(module, name, error)


def unshelved(pickled: bytes) -> Any:
    return Unpickler(io.BytesIO(pickled)).load()


def same(value: Any) -> Any:
    return value


def fill_attributes(target: Any, values: Mapping[str, Any]) -> None:
    vars(target).update(values)


# Tensors


def weight(key: str, cls: type[torch.Tensor] | None, requires_grad: bool) -> torch.Tensor:
    return _typed(_find(_tensors.get()[0], key), cls, requires_grad)


def quantized(parts: Mapping[str, Any]) -> torch.Tensor:
    if "axis" in parts:
        return torch._make_per_channel_quantized_tensor(*parts.values())
    return torch._make_per_tensor_quantized_tensor(*parts.values())


def extra(key: str, cls: type[torch.Tensor] | None, requires_grad: bool) -> torch.Tensor:
    return _typed(_find(_tensors.get()[1], key), cls, requires_grad)


def extra_tree(node: Any) -> Any:
    return tree.decode(node, functools.partial(_find, _tensors.get()[1]))


def _find(tensors: Tensors, key: str) -> torch.Tensor:
    if key not in tensors:
        raise SnapshotError(f"The captured model refers to the tensor {key!r}, which was not sent.")
    return tensors[key]


def _typed(
    tensor: torch.Tensor, cls: type[torch.Tensor] | None, requires_grad: bool
) -> torch.Tensor:
    if cls is None or absent.is_absent(cls):
        return tensor
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


# nn.Module


def module(cls: type[nn.Module]) -> nn.Module:
    if absent.is_absent(cls):
        return absent.absent_module(cls._absence)  # type: ignore[attr-defined]
    made = object.__new__(cls)
    vars(made).update(vars(nn.Module()))
    return made


def unwrapped(inner: nn.Module, aliases: list[str]) -> nn.Module:
    for name in aliases:
        if not hasattr(inner, name):
            vars(inner)[name] = inner
    return inner


def script_module(saved: bytes, state: dict[str, torch.Tensor]) -> Any:
    script = torch.jit.load(io.BytesIO(saved), map_location="cpu")
    script.load_state_dict(state)
    return script


def script_function(name: str, saved: bytes) -> Callable[..., Any]:
    loaded = torch.jit.load(io.BytesIO(saved), map_location="cpu")

    def call(*args: Any, **kwargs: Any) -> Any:
        return loaded(*args, **kwargs)

    call.__name__ = name
    return call


def operator(name: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError as error:
        return absent.missing(name, error)


# Python modules


def library_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return absent.missing(name, error)


def namespace(
    values: dict[str, Any], names: list[str], imported: bool, is_package: bool, parent: Any
) -> types.ModuleType:
    """One of the user's modules, still empty. In the trainer it had `names`."""
    name = str(values.get("__name__"))
    made = types.ModuleType(name)

    def unsent(attribute: str) -> Any:
        if attribute not in names:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return absent.left_behind(absent.why_unneeded(f"{name}.{attribute}"))

    vars(made).update(values, __builtins__=builtins, __getattr__=unsent)
    made.__spec__ = ModuleSpec(name, None, is_package=is_package)
    if is_package:
        made.__path__ = []
    if imported:
        for shadowed in [other for other in sys.modules if other.startswith(f"{name}.")]:
            del sys.modules[shadowed]  # The worker has a package of the same name.
        sys.modules[name] = made
        if parent is not None:
            vars(parent).setdefault(name.rpartition(".")[2], made)
    return made


def fill_module(target: types.ModuleType, values: Mapping[str, Any]) -> None:
    """A placeholder never displaces a value that some function has brought along."""
    own = vars(target)
    own.update({k: v for k, v in values.items() if k not in own or not absent.is_absent(v)})


# Functions


def function(code: types.CodeType, home: Any, name: str, closure: Any) -> Any:
    return (
        home
        if absent.is_absent(home)
        else types.FunctionType(code, vars(home), name, None, closure)
    )


def fill_function(target: Any, state: tuple[Any, ...]) -> None:
    fields, attributes, values, _imports = state
    if absent.is_absent(target):
        return
    for name, value in fields.items():
        setattr(target, name, value)
    vars(target).update(attributes)
    target.__globals__.update(values)


def cell() -> types.CellType:
    return types.CellType()


def fill_cell(target: types.CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        (target.cell_contents,) = contents


def lru_cache(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def cached_property(getter: Callable[[Any], Any], name: str) -> Any:
    made = functools.cached_property(getter)
    made.attrname = name
    return made


# Classes


def cls(
    meta: Any, builder: Any, name: str, bases: tuple[type, ...], body: dict[str, Any], home: Any
) -> type:
    """A class with no members yet. `builder` is the nearest metaclass that is not the user's."""
    if absent.is_absent(builder):
        meta = builder = type
    prepared = builder.__prepare__(name, bases)
    for key, value in body.items():
        prepared[key] = value
    made: type = builder.__new__(meta, name, bases, prepared)
    if not issubclass(builder, enum.EnumType):
        builder.__init__(made, name, bases, prepared)
    if getattr(made, "__abstractmethods__", None):  # Its members come later, and may define them.
        made.__abstractmethods__ = frozenset()  # type: ignore[attr-defined]
    if home is not None and made.__qualname__ == name:
        vars(home).setdefault(name, made)  # `inspect` and `torch.jit.script` look for it there.
    return made


def fill_class(target: type, members: Mapping[str, Any]) -> None:
    for name, value in members.items():
        is_lost_constructor = name == "__init__" and absent.is_absent(value)
        type.__setattr__(target, name, absent.constructor(value) if is_lost_constructor else value)


@functools.cache
def _stand_in(module: str, name: str, is_module: bool) -> type:
    return type(name, (nn.Module,) if is_module else (), {"__module__": module})


def library_base(module: str, qualname: str, is_module: bool, members: list[str]) -> Any:
    """A base of one of the user's classes. If it is missing, only its own members are."""
    try:
        return functools.reduce(getattr, qualname.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        made = _stand_in(module, qualname, is_module)
        for name in members:
            if not name.startswith("__") or name in ("__call__", "__getitem__", "__iter__"):
                setattr(made, name, absent.missing(module, error))
        return made
