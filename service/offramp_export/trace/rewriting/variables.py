"""All that a loop's body could change behind its back, through the functions that it calls."""

from __future__ import annotations

import gc
import io
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from offramp.snapshot.origin import is_user_module
from offramp_export.internals import unobserved

_CONTAINERS = dict, list, tuple, set, deque, CellType, MethodType, partial, SimpleNamespace
_WRAPPERS = staticmethod, classmethod, property, nn.Module


class Variables:
    """What can be reached from some objects. Of functions, only those that `ran` lead anywhere."""

    def __init__(self, roots: Iterable[Any], ran: Collection[CodeType]) -> None:
        self._roots, self._ran = list(roots), ran
        self._before = self._read()  # It keeps the objects alive, so that their ids tell.

    def have_changed(self) -> bool:
        now = self._read()
        return [state for _, state in now] != [state for _, state in self._before]

    def _read(self) -> list[tuple[Any, Any]]:
        found, waiting, seen = [], list(self._roots), set()
        with unobserved():
            while waiting:
                value = waiting.pop()
                found.append((value, (id(value), _contents(value))))
                if id(value) not in seen:
                    seen.add(id(value))
                    waiting += self._inside(value)
        return found

    def _inside(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, FunctionType):
            own = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
            return [*own, *_globals(value)] if value.__code__ in self._ran else ()
        if issubclass(kind, type):
            return [*vars(value).values(), *value.__bases__] if self._is_models(value) else ()
        if issubclass(kind, _CONTAINERS + _WRAPPERS) or self._is_models(kind):
            getattr(value, "__dict__", None)  # Python may make it only now, which is no change.
            return gc.get_referents(value)
        return ()

    def _is_models(self, cls: type) -> bool:
        functions = (each for each in vars(cls).values() if type(each) is FunctionType)
        return is_user_module(cls.__module__) or any(
            each.__code__ in self._ran for each in functions
        )


def _globals(function: FunctionType) -> Iterator[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    names = [name for code in codes for name in code.co_names]
    spaces = [function.__globals__]
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not isinstance(value, ModuleType):
                yield value
            elif not any(vars(value) is each for each in spaces):
                spaces.append(vars(value))


def _contents(value: Any) -> Any:
    """Of an object that changes in place, and holds no other objects."""
    kind = type(value)
    if issubclass(kind, Tensor):
        return None if value.is_inference() else value._version
    if issubclass(kind, np.ndarray):
        return value.tobytes()
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        return object()  # It does not tell how far it is.
    return None
