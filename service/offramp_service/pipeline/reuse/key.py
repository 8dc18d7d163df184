"""The key of a graph: a digest of what the exported method depends on, but for weights' values.

A snapshot's pickle cannot serve: it differs between processes, and holds step counters and metric
state. So one eager call is profiled for the code that runs, and only what that code names is
digested. Naming too much costs a conversion. Naming too little is caught by validation.
"""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import logging
import sys
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offramp.snapshot.origin import is_user_module, origin
from offramp.snapshot.rebuild.absent import is_absent
from offramp_service.pipeline.model.prepare import named_tensors
from offramp_service.pipeline.validation.health import Slot

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_PRINTABLE = (*_ATOMS, enum.Enum, PurePath, torch.dtype, torch.device, np.generic, np.dtype)
_READS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_NAME", "IMPORT_FROM"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_MODULE_OWN = frozenset(vars(nn.Module()))


class Coverage:
    """The code that a call runs."""

    def __init__(self) -> None:
        self._ran: dict[CodeType, dict[str, Any]] = {}
        self._ignored: set[tuple[int, str]] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        def note(frame: FrameType, event: str, argument: Any) -> None:
            self._ran.setdefault(frame.f_code, frame.f_globals)

        # Returning None from a trace function leaves a frame's lines untraced, so this is cheap.
        before = sys.gettrace()
        sys.settrace(note)
        try:
            yield
        finally:
            sys.settrace(before)

    def ignore(self, slots: Iterable[Slot]) -> None:
        """Leave out variables that change with every call, to no effect."""
        self._ignored |= {(id(slot.holder), slot.key) for slot in slots}

    def key(self, model: nn.Module, *context: Any) -> str:
        """`context` is what else the graph depends on."""
        walk = _Walk(self._ran, self._ignored, named_tensors(model).values())
        known = -1
        while known != len(walk.user_names):  # A function that did not run can name more.
            known = len(walk.user_names)
            digest = walk.digest(model, context)
        return digest


@functools.cache
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the globals that a function may read."""
    attributes = {value for value in code.co_consts if isinstance(value, str)}
    variables = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in _READS:
            attributes.update(instruction.argval.split("."))
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(instruction.argval)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            attributes |= _names(inner)[0]
            variables |= _names(inner)[1]
    return frozenset(attributes), frozenset(variables)


@functools.cache
def _is_users_class(cls: type) -> bool:
    return is_user_module(cls.__module__)


@functools.cache
def _is_library_driven(cls: type) -> bool:
    """Whether code other than the user's may read an instance's attributes."""
    return not _is_users_class(cls) or any(
        not (_is_users_class(base) or base.__module__.startswith(("offramp.", "builtins")))
        for base in cls.__mro__
        if base is not nn.Module
    )


class _Walk:
    def __init__(
        self,
        ran: Mapping[CodeType, dict[str, Any]],
        ignored: Set[tuple[int, str]],
        weights: Iterable[Tensor],
    ) -> None:
        self._ignored = ignored
        self._weights = set(map(id, weights))
        self._user_code = {
            code: namespace
            for code, namespace in ran.items()
            if origin(code.co_filename) == "user" and code.co_name != "<module>"
        }
        self.user_names = {name for code in self._user_code for name in _names(code)[0]}
        self._library_names: set[str] = set()
        packages = set()
        for code, namespace in ran.items():
            is_library = origin(code.co_filename) == "library"
            if is_library or "/torch/nn/" in code.co_filename:
                self._library_names.update(code.co_names)
                self._library_names.update(c for c in code.co_consts if isinstance(c, str))
                packages.add(str(namespace.get("__name__")).partition(".")[0])
        self._library_names -= _MODULE_OWN
        self._versions = {
            name: str(vars(sys.modules[name]).get("__version__"))
            for name in sorted(packages & sys.modules.keys())
        }
        self._parts: list[str] = []
        self._seen: dict[int, tuple[int, Any]] = {}

    def digest(self, model: nn.Module, context: Any) -> str:
        self._parts, self._seen = [], {}
        self._visit((context, self._versions, model))
        for code, namespace in self._user_code.items():
            self._visit_code(code, namespace)
        for name, module in sorted(sys.modules.copy().items()):  # For imports inside functions.
            if name.rpartition(".")[2] in self.user_names and is_user_module(name):
                self._visit(module)
        return hashlib.sha256("\0".join(self._parts).encode(errors="replace")).hexdigest()

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if is_absent(value):
            self._parts.append("absent")
        elif issubclass(kind, _PRINTABLE):
            self._parts.append(repr(value))
        elif issubclass(kind, tuple):
            self._visit_all(value)
        elif id(value) in self._seen:
            self._parts.append(f"@{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._parts.append(f"<{kind.__qualname__}>")
            self._visit_new(value)

    def _visit_all(self, values: Iterable[Any]) -> None:
        self._parts.append("(")
        for value in values:
            self._visit(value)
        self._parts.append(")")

    def _visit_new(self, value: Any) -> None:
        match value:
            case Tensor() if nn.parameter.is_lazy(value):
                pass
            case Tensor():
                self._parts.append(f"{value.dtype}{tuple(value.shape)}")
                if id(value) not in self._weights and value.layout == torch.strided:
                    self._visit_new(
                        value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
                    )
            case np.ndarray():
                self._parts.append(f"{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}")
            case CodeType():
                self._visit_all((value.co_code, value.co_names, value.co_varnames, value.co_consts))
            case set() | frozenset():
                self._visit_all(sorted(repr(v) if isinstance(v, _PRINTABLE) else "" for v in value))
            case FunctionType():
                self._visit_function(value)
            case MethodType():
                self._visit_all((value.__func__, value.__self__))
            case functools.partial():
                self._visit_all((value.func, value.args, value.keywords))
            case property():
                self._visit(value.fget)
            case staticmethod() | classmethod():
                self._visit(value.__func__)
            case type():
                self._visit_class(value)
            case ModuleType():
                self._parts.append(value.__name__)
                if is_user_module(value.__name__):
                    self._visit_named(vars(value), self.user_names)
            case torch.jit.ScriptFunction():
                self._parts.append(str(value.code))
            case logging.Logger():
                pass
            case _:
                self._visit_object(value)

    def _visit_named(self, holder: Mapping[str, Any], *name_sets: Set[str]) -> None:
        for name in sorted(name for name in holder if any(name in names for names in name_sets)):
            if (id(holder), name) not in self._ignored and not name.startswith("__"):
                self._parts.append(name)
                self._visit(holder[name])

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        attributes, variables = _names(code)
        self.user_names |= attributes
        self._visit(code)
        self._visit_named(namespace, variables)

    def _visit_function(self, function: FunctionType) -> None:
        self._parts.append(function.__qualname__)
        if origin(function.__code__.co_filename) != "user":
            self._visit(getattr(function, "__wrapped__", None))
            return
        self._visit_code(function.__code__, function.__globals__)
        self._visit_all((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            try:
                self._visit(cell.cell_contents)
            except ValueError:
                self._parts.append("unset")

    def _visit_class(self, cls: type) -> None:
        self._parts.append(f"{cls.__module__}.{cls.__qualname__}")
        if _is_users_class(cls):
            self._visit_named(vars(cls), self.user_names, {"forward"})
            self._visit(cls.__bases__)

    def _visit_object(self, value: Any) -> None:
        cls: Any = type(value)
        self._visit(cls)
        if isinstance(value, dict | UserDict):
            self._visit_all(value.items())
        elif isinstance(value, list | deque):
            self._visit_all(value)
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict):
            slots = getattr(cls, "__slots__", ())
            attributes = {name: getattr(value, name, None) for name in slots}
        if isinstance(value, torch.jit.ScriptModule):
            self._visit(str(getattr(value, "code", "")))
            self._visit_all((*value._parameters.items(), *value._buffers.items()))
            self._visit_all(value._modules.items())
            return
        if isinstance(value, nn.Module):
            self._visit_all((value._parameters, value._buffers, value._modules))
            # The keys of hooks come from a counter of the trainer's process.
            self._visit_all(tuple(attributes[name].values()) for name in _HOOKS)
        library = self._library_names if _is_library_driven(cls) else set()
        self._visit_named(attributes, self.user_names, library)
