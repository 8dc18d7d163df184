"""Placeholders for what did not travel, or is not installed. Using one raises a clear error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import nn

from offramp.errors import RebuildError

_tolerant = ContextVar("tolerant", default=False)


@contextmanager
def tolerated() -> Iterator[None]:
    """While a pickle loads, it may construct and fill a missing class as it would the real one."""
    token = _tolerant.set(True)
    try:
        yield
    finally:
        _tolerant.reset(token)


def _refuse(placeholder: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
    code, reason = placeholder._absence
    raise RebuildError(code, f"The model uses {reason}.")


def _attribute(placeholder: Any, name: str) -> Any:
    # Libraries probe whatever they meet for private attributes. A public one is a real use, and
    # an AttributeError would let `getattr(config, "scale", 1.0)` fall back in silence.
    if name.startswith("_"):
        raise AttributeError(name)
    return placeholder if _tolerant.get() else _refuse(placeholder)


def _use(placeholder: Any, *_args: Any, **_kwargs: Any) -> Any:
    return placeholder if _tolerant.get() else _refuse(placeholder)


class _AbsentType(type):
    __getattr__ = _attribute


class Absent(metaclass=_AbsentType):
    """A missing class is a subclass of this one, and anything else that is missing an instance."""

    _absence: tuple[str, str] = ("left_behind", "a value that did not travel")

    def __new__(cls, *_args: Any, **_kwargs: Any) -> Absent:
        if not _tolerant.get():
            _refuse(cls)
        return super().__new__(cls)

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __repr__(self) -> str:
        return "<absent>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _placeholder, self._absence

    @classmethod
    def __torch_function__(
        cls, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        values = [*args, *(kwargs or {}).values()]
        values += [item for value in values if type(value) in (list, tuple) for item in value]
        _refuse(next(filter(is_absent, values), cls))

    def __eq__(self, other: object) -> bool:
        return _refuse(self) if isinstance(other, str | bytes | int | float) else self is other

    __hash__ = object.__hash__
    __getattr__ = _attribute
    __call__ = __setitem__ = _use


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_PROTOCOLS = "bool len iter contains getitem int float index str format fspath enter exit neg abs"
for _name in _ARITHMETIC.split():
    setattr(Absent, f"__{_name}__", _refuse)
    setattr(Absent, f"__r{_name}__", _refuse)
for _name in (*_PROTOCOLS.split(), "lt", "le", "gt", "ge", "array"):
    setattr(Absent, f"__{_name}__", _refuse)


class AbsentModule(nn.Module):
    """A child that is missing. It keeps its place, and any weights, until it is called."""

    _absence = Absent._absence

    @torch.jit.unused  # Or it would keep TorchScript from compiling a parent that never calls it.
    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self)


def is_absent(value: Any) -> bool:
    return issubclass(type(value), (Absent, _AbsentType, AbsentModule))


def require(value: Any) -> None:
    if is_absent(value):
        _refuse(value)


def constructor(placeholder: Absent) -> Callable[..., None]:
    """For a missing `__init__`. TorchScript reads its source, so it has to be a real function."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        placeholder(self, *args, **kwargs)

    return __init__


def why_unneeded(name: str) -> str:
    return (
        f"{name}, which stayed on the training node because no code that the exported method "
        "reaches mentions it by name. Refer to it directly, or keep it in a buffer"
    )


def why_missing(module: str, error: Exception) -> tuple[str, str]:
    package = module.partition(".")[0]
    return "missing_package", (
        f"the package {package!r}, which the worker lacks or has in another version ({error}). "
        "Install it in the worker's environment, then retry the job"
    )


def left_behind(reason: str) -> Absent:
    return _placeholder("left_behind", reason)


def left_module(reason: str) -> AbsentModule:
    return absent_module(("left_behind", reason))


def absent_module(absence: tuple[str, str]) -> AbsentModule:
    module = AbsentModule()
    module._absence = absence
    return module


def missing(module: str, error: Exception) -> Absent:
    return _placeholder(*why_missing(module, error))


def missing_class(module: str, name: str, error: Exception) -> type:
    return _AbsentType(name.rpartition(".")[2], (Absent,), {"_absence": why_missing(module, error)})


def _placeholder(code: str, reason: str) -> Absent:
    placeholder = object.__new__(Absent)
    placeholder._absence = code, reason
    return placeholder
