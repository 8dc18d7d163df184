"""Digests the objects that some code can reach, alike in every process."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import io
import logging
import os
import sys
import weakref
from collections import UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offramp.snapshot.capture.bytecode import mentions
from offramp.snapshot.capture.code import cell_contents
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.memo import per_class
from offramp.snapshot.origin import is_user_file, is_user_module
from offramp.snapshot.rebuild.absent import is_absent

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.Size)
_NAMED = (
    PurePath,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    np.generic,
    np.dtype,
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_MODULE_OWN = frozenset(vars(nn.Module())) - {"training"}
_HEAP_TYPE = 1 << 9


class Undigestable(Exception):
    """Its text completes the sentence "Graphs are not reused, since ..."."""


class Digest:
    def __init__(
        self, reach: Reach, ignored: Set[tuple[int, str]], weights: Iterable[Tensor]
    ) -> None:
        """`ignored` pairs a namespace's id with a name in it. Of `weights`, only shapes count."""
        self._reach = reach
        self._ignored = ignored
        self._weights = set(map(id, weights))
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        kind = type(value)
        if is_absent(value):
            self._write("absent")
        elif kind in _ATOMS or issubclass(kind, _NAMED):
            self._write(repr(value))
        elif kind is tuple:
            self._add_all(value)
        elif id(value) in self._seen:
            self._write(f"@{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._write(f"<{kind.__qualname__}>")
            self._add_new(value)

    def add_code(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        used = mentions(code)
        self._reach.read_code(used)
        self.add(code)
        names = namespace.keys() if "globals" in used.globals else used.globals
        self._add_named(namespace, names.__contains__)

    def add_imports(self) -> None:
        """The user's modules that functions import as they run."""
        for name, module in sorted(sys.modules.copy().items()):
            if is_user_module(name) and self._reach.imports(name):
                self.add(module)

    def _write(self, text: str) -> None:
        self._hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _add_all(self, values: Iterable[Any]) -> None:
        self._write("(")
        for value in values:
            self.add(value)
        self._write(")")

    def _add_named(self, namespace: Mapping[str, Any], is_needed: Callable[[str], bool]) -> None:
        for name in sorted(name for name in namespace if isinstance(name, str)):
            if (id(namespace), name) not in self._ignored and is_needed(name):
                self._reach.read_value(namespace[name])
                self._add_all((name, namespace[name]))

    def _add_new(self, value: Any) -> None:
        match value:
            case Tensor():
                self._add_tensor(value)
            case np.ndarray() if value.dtype.kind != "O":
                self._write(f"{value.dtype}{value.shape}")
                self._hash.update(value.tobytes())
            case CodeType():
                self._add_all((value.co_code, value.co_names, value.co_varnames, value.co_consts))
            case set() | frozenset():
                self._add_all(sorted(map(self._digest_apart, value)))
            case FunctionType():
                self._add_function(value)
            case MethodType():
                self._add_all((value.__func__, value.__self__))
            case BuiltinFunctionType():
                owner = None if isinstance(value.__self__, ModuleType) else value.__self__
                self._add_all((value.__module__, value.__qualname__, owner))
            case property():
                self.add(value.fget)
            case functools.cached_property():
                self.add(value.func)
            case staticmethod() | classmethod():
                self.add(value.__func__)
            case weakref.ref():
                self.add(value())
            case type():
                self._add_class(value)
            case ModuleType():
                self._write(value.__name__)
                if is_user_module(value.__name__):
                    self._add_named(vars(value), self._is_users_attribute)
            case torch._ops.OpOverload() | torch._ops.OpOverloadPacket():
                self._write(str(value))
            case torch.jit.ScriptFunction():
                self._write(str(value.code))
            case torch.jit.ScriptModule():
                self._add_script(value)
            case logging.Logger() | io.IOBase() | os._Environ():
                pass  # They are the worker's own, and the same in every job.
            case _:
                self._add_object(value)

    def _digest_apart(self, value: Any) -> str:
        apart = Digest(self._reach, self._ignored, ())
        apart.add(value)
        return apart.hexdigest()

    def _is_users_attribute(self, name: str) -> bool:
        return not name.startswith("__") and self._reach.may_name(name)

    def _add_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            return
        self._write(f"{tensor.dtype}{tensor.layout}{tuple(tensor.shape)}")
        self._add_named(vars(tensor), self._is_users_attribute)
        if tensor.layout != torch.strided:  # A graph holds a sparse tensor as a constant.
            sparse = tensor.detach().to_sparse().coalesce()
            self._add_all((sparse.indices(), sparse.values()))
        elif id(tensor) not in self._weights:
            self._hash.update(bytes_of(tensor))

    def _add_function(self, function: FunctionType) -> None:
        self._add_all((function.__module__, function.__qualname__))
        if is_user_file(function.__code__.co_filename):
            self.add_code(function.__code__, function.__globals__)
        elif "<" not in function.__code__.co_qualname:
            return  # A library's version stands for its functions, but not for their closures.
        else:
            self._write(f"{function.__code__.co_qualname}:{function.__code__.co_firstlineno}")
        self._add_all((function.__defaults__, function.__kwdefaults__))
        self._add_named(vars(function), self._is_users_attribute)
        self._add_all(map(cell_contents, function.__closure__ or ()))

    def _add_class(self, cls: type) -> None:
        self._write(f"{cls.__module__}.{cls.__qualname__}")
        if is_user_module(cls.__module__):
            members = {k: v for k, v in vars(cls).items() if not _is_bookkeeping(k, v)}
            self._add_named(members, self._reach.needs)
            self.add(cls.__bases__)

    def _add_script(self, module: Any) -> None:
        self._write(str(getattr(module, "code", "")))
        self._add_all((*module._parameters.items(), *module._buffers.items()))
        self._add_all(module._modules.items())
        self._add_all(
            module._c.getattr(name) for name in sorted(module._concrete_type.get_attributes())
        )

    def _add_object(self, value: Any) -> None:
        cls = type(value)
        self.add(cls)
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, nn.Module):
            self._add_all((value._parameters, value._buffers, value._modules))
            # The keys of hooks come from a counter of the trainer's process.
            self._add_all(tuple(vars(value)[name].values()) for name in _HOOKS)
        elif isinstance(value, enum.Enum):
            self._add_all((value.name, value.value))
        elif isinstance(value, dict | UserDict):
            self._add_all(
                (*value.items(), value.default_factory if isinstance(value, defaultdict) else None)
            )
        elif isinstance(value, list | tuple | deque):
            self._add_all(value)
        elif not _has_only_attributes(cls):
            self._add_reduced(value)
            return
        if isinstance(attributes, dict):
            is_needed = self._reach.needs if _is_library_driven(cls) else self._is_users_attribute
            self._add_named(attributes, lambda name: name not in _MODULE_OWN and is_needed(name))

    def _add_reduced(self, value: Any) -> None:
        """What an object keeps outside its `__dict__`, as pickle would find it."""
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(2)
        except Exception:
            raise Undigestable(
                f"it holds a {type(value).__qualname__}, which has no digest"
            ) from None
        if isinstance(reduced, str):
            self._add_all((reduced, getattr(value, "__wrapped__", None)))
        else:
            self._add_all(tuple(part) if isinstance(part, Iterator) else part for part in reduced)


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy().data


def _is_bookkeeping(name: str, member: Any) -> bool:
    """What Python puts in a class: descriptors of slots, a docstring, a dataclass's fields."""
    if name.startswith("__") or name == "_abc_impl":
        return not isinstance(member, FunctionType) or name == "__init__"
    return isinstance(member, MemberDescriptorType) or type(member).__name__ == "_tuplegetter"


@per_class
def _has_only_attributes(cls: type) -> bool:
    """Whether an instance is all in its `__dict__`: no base is written in C, and none has slots."""
    return all(
        base.__flags__ & _HEAP_TYPE
        and not vars(base).get("__slots__")
        and "__new__" not in vars(base)
        for base in cls.__mro__[:-1]
    ) or cls in (SimpleNamespace, object)


@per_class
def _is_library_driven(cls: type) -> bool:
    """Whether code other than the user's may read an instance's attributes."""
    return any(
        not (is_user_module(base.__module__) or base.__module__.startswith("offramp."))
        for base in cls.__mro__[:-1]
        if base is not nn.Module
    )
