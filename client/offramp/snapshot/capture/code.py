"""Pickles the user's functions, classes and modules by value.

Each namespace is made once on the worker, and every function's globals are bound to it. So a global
has one value there, whether it is read directly or through an import inside `forward`.
"""

from __future__ import annotations

import enum
import importlib.util
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from offramp.snapshot import accelerators
from offramp.snapshot.capture import lightning, stand_ins
from offramp.snapshot.capture.bytecode import Import, Mentions, mentions
from offramp.snapshot.capture.reach import is_small_and_numeric
from offramp.snapshot.capture.selection import Reduction, Selector, unneeded
from offramp.snapshot.capture.sources import Sources
from offramp.snapshot.origin import (
    is_importable,
    is_imported,
    is_user_globals,
    is_user_module,
    package_of,
    version_of,
)
from offramp.snapshot.rebuild import makers
from offramp.snapshot.signatures import annotations_of

Reduced = tuple[Any, ...]

_MODULE_IDENTITY = ("__name__", "__file__", "__package__")
_DYNAMIC_IMPORT = frozenset({"import_module", "__import__", "modules"})
_OWN_NAMESPACE = _DYNAMIC_IMPORT | {"globals", "eval", "exec"}
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__")
_MADE_WITH_CLASS = frozenset(
    {
        "__annotate_func__",
        "__annotations_cache__",
        "__dict__",
        "__weakref__",
        "__slotnames__",
        "__abstractmethods__",
        "_abc_impl",
        "_backward_cls",
    }
)
# These list a class's attributes, which is no sign that anything reads them.
_DECLARATIONS = ("__annotations__", "__static_attributes__")
_NAMEDTUPLE = ("_fields", "_field_defaults", "_make", "_replace", "_asdict")
_SKELETON = ("__module__", "__doc__", "__slots__", "__orig_bases__")


class CodeReducer:
    def __init__(self, selector: Selector, sources: Sources) -> None:
        self._selector = selector
        self._reach = selector.reach
        self._sources = sources
        self._namespaces: dict[int, Reduction] = {}
        self.library_classes: dict[type, None] = {}
        self._libraries: set[str] = set()
        self.texts: dict[str, str] = {}
        """By file name. Empty for a file that no longer says what the trainer runs."""
        self.unimported: dict[str, tuple[str | None, bool]] = {}
        """Modules to import from their text: the file, and whether it is a package."""

    def function(self, function: types.FunctionType) -> Reduced:
        code, namespace = function.__code__, function.__globals__
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS}
        values: dict[str, Any] = {}
        imports: list[Any] = []
        if is_user_globals(namespace):
            used = mentions(code)
            self._reach.read_code(used)
            self._note_source(function)
            fields["__annotations__"] = annotations_of(function)
            for name in sorted(used.globals & namespace.keys()):
                values[name] = self._selector.needed(name, namespace[name])
            imports = [*self._imports(used, namespace), *_submodules(values, used)]
            if (used.globals | used.attributes) & _OWN_NAMESPACE:
                imports.append(Reduction(makers.fill_module, *self._contents(namespace)))
            for value in (*(function.__defaults__ or ()), *_cell_values(function)):
                self._reach.read_value(value)
        arguments = code, self._namespace(namespace), function.__name__, function.__closure__
        state = fields, vars(function), values, imports
        return makers.function, arguments, state, None, None, makers.fill_function

    def module(self, module: types.ModuleType) -> Reduced:
        if not is_user_module(module.__name__):
            self.note_library(module.__name__)
            return makers.library_module, (module.__name__,)
        namespace, values = self._contents(vars(module))
        return makers.same, (namespace,), values, None, None, makers.fill_module

    def cls(self, cls: type) -> Reduced:
        own = vars(cls)
        skeleton = {name: own[name] for name in _SKELETON if name in own}
        skeleton["__qualname__"] = cls.__qualname__
        members = {
            name: value
            for name, value in own.items()
            if name not in _MADE_WITH_CLASS
            and name not in skeleton
            and not isinstance(value, types.MemberDescriptorType)
        }
        if annotations := annotations_of(cls):
            members["__annotations__"] = annotations
        self.note_class(cls)
        if issubclass(cls, enum.Enum):
            skeleton |= {name: member._value_ for name, member in cls.__members__.items()}
            members = {n: v for n, v in members.items() if n not in skeleton and not _is_sunder(n)}
            members.pop("__new__", None)
        elif is_user_module(cls.__module__):
            members = {name: self._member(cls, name, value) for name, value in members.items()}
            members = {name: value for name, value in members.items() if value is not _OMIT}

        meta = type(cls)
        builder = next(base for base in meta.__mro__ if is_importable(base))
        bases = tuple(map(_base, cls.__bases__))
        home = sys.modules.get(cls.__module__) if is_user_module(cls.__module__) else None
        arguments = (
            meta,
            builder,
            cls.__name__,
            bases,
            skeleton,
            home and self._namespace(vars(home)),
        )
        return makers.cls, arguments, members, None, None, makers.fill_class

    def note_class(self, cls: type) -> None:
        for base in cls.__mro__:
            if base in self.library_classes or is_user_module(base.__module__):
                continue
            if kind := accelerators.kind_of(base):
                self.note_class(stand_ins.class_for(kind))
                continue
            self.library_classes[base] = None
            if base not in (nn.Module, object) and not lightning.is_base(base):
                self._reach.read_library_class(base)

    def note_library(self, module: object) -> None:
        self._libraries.add(str(module).partition(".")[0])

    def library_versions(self) -> dict[str, str]:
        packages = self._libraries | set(map(package_of, self.library_classes))
        found = {name: version_of(name) for name in sorted(packages - sys.stdlib_module_names)}
        return {name: version for name, version in found.items() if version}

    def needed_libraries(self) -> set[str]:
        """Those that a worker may have to import."""
        classes = (cls for cls in self.library_classes if not lightning.is_base(cls))
        return {*self._libraries, *map(package_of, classes)} - {*sys.stdlib_module_names, "offramp"}

    def _member(self, cls: type, name: str, value: Any) -> Any:
        if is_small_and_numeric(value) or name in _DECLARATIONS:
            return value
        if self._reach.needs_member(cls, name) or _is_made_by_namedtuple(cls, name):
            return self._selector.needed(name, value)
        return (
            _OMIT if name in ("__init_subclass__", "__set_name__") else unneeded(cls.__name__, name)
        )

    def _namespace(self, namespace: Mapping[str, Any]) -> Reduction:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = self._make_namespace(namespace)
        return self._namespaces[id(namespace)]

    def _make_namespace(self, namespace: Mapping[str, Any]) -> Reduction:
        if not is_user_globals(namespace):
            return Reduction(makers.library_module, namespace["__name__"])
        values = {name: namespace[name] for name in _MODULE_IDENTITY if name in namespace}
        # `torch.jit.script` looks up the names in annotations, which bytecode does not mention.
        values |= {name: value for name, value in namespace.items() if _is_for_annotations(value)}
        name = str(namespace.get("__name__"))
        parent = sys.modules.get(name.rpartition(".")[0]) if is_imported(namespace) else None
        return Reduction(
            makers.namespace,
            values,
            [key for key in namespace if isinstance(key, str) and not key.startswith("__")],
            is_imported(namespace),
            "__path__" in namespace,
            parent and self._namespace(vars(parent)),
        )

    def _contents(self, namespace: Mapping[str, Any]) -> tuple[Reduction, dict[str, Any]]:
        """For a namespace that code holds as an object, and so may read any name from."""
        public = {
            name: value
            for name, value in namespace.items()
            if not name.startswith("__") or name in ("__all__", "__version__", "__getattr__")
        }
        return self._namespace(namespace), self._selector.select(
            str(namespace.get("__name__")), public
        )

    def _note_source(self, function: types.FunctionType) -> None:
        file = function.__code__.co_filename
        if self._sources.is_stale(function):
            self.texts[file] = ""
        elif file not in self.texts and (text := self._sources.text(file)):
            self.texts[file] = text

    def _imports(self, used: Mentions, namespace: Mapping[str, Any]) -> Iterator[types.ModuleType]:
        """The user's modules that the code imports as it runs. Those not yet loaded go as text."""
        wanted = list(used.imports)
        if (used.globals | used.attributes) & _DYNAMIC_IMPORT:
            for text in sorted(used.strings):
                name = text.strip(".")
                if all(part.isidentifier() for part in name.split(".")):
                    everything = ("*",) if text.endswith(".") else ()  # As in f"layers.{kind}".
                    wanted.append(Import(name, len(text) - len(text.lstrip(".")), everything))
        for statement in wanted:
            for name in self._imported_names(statement, namespace.get("__package__")):
                if name in sys.modules:
                    if is_user_module(name):
                        yield sys.modules[name]
                    else:
                        self.note_library(name)
                elif name not in self.unimported:
                    yield from self._add_unimported(name)

    def _imported_names(self, statement: Import, package: str | None) -> Iterator[str]:
        try:
            target = importlib.util.resolve_name("." * statement.level + statement.module, package)
        except ImportError:
            return
        parts = target.split(".")
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        yield from (f"{target}.{name}" for name in statement.names if name != "*")
        if "*" in statement.names and (spec := self._sources.find(target)):
            yield from self._sources.submodules(target, spec.submodule_search_locations or ())

    def _add_unimported(self, name: str) -> Iterator[types.ModuleType]:
        spec = self._sources.find(name)
        if spec is None:
            return
        self.unimported[name] = spec.origin, spec.submodule_search_locations is not None
        if spec.origin is None:
            return
        self.texts[spec.origin] = self._sources.text(spec.origin)
        if (code := self._sources.compile(spec.origin)) is not None:
            used = mentions(code)
            self._reach.read_code(used)
            self._reach.read_value(used.globals)  # They may come from `import *`.
            yield from self._imports(used, {"__package__": spec.parent})


_OMIT = object()


def _base(cls: type) -> Any:
    if lightning.is_base(cls):
        return lightning.stand_in(cls)
    if (kind := accelerators.kind_of(cls)) and not is_user_module(cls.__module__):
        return _base(stand_ins.class_for(kind))
    if package_of(cls) in ("torch", *sys.stdlib_module_names) or not is_importable(cls):
        return cls
    inherited = (base for base in cls.__mro__ if base not in (nn.Module, object))
    members = sorted({name for base in inherited for name in vars(base)})
    is_module = issubclass(cls, nn.Module)
    return Reduction(makers.library_base, cls.__module__, cls.__qualname__, is_module, members)


def _submodules(values: Mapping[str, Any], used: Mentions) -> Iterator[Reduction]:
    """After `import scipy.signal` the global is `scipy`, and the worker must import the rest."""
    pending = [
        value.__name__ for value in values.values() if issubclass(type(value), types.ModuleType)
    ]
    for parent in pending:
        for attribute in sorted(used.attributes):
            if (name := f"{parent}.{attribute}") in sys.modules and not is_user_module(name):
                pending.append(name)
                yield Reduction(makers.library_module, name)


def _is_for_annotations(value: Any) -> bool:
    if value is torch or value is torch.Tensor or value is sys.modules["typing"]:
        return True
    return type(value).__module__ == "typing" and getattr(value, "__module__", None) == "typing"


def _cell_values(function: types.FunctionType) -> Iterator[Any]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            yield from cell_contents(cell)


def cell_contents(cell: types.CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # The variable has no value yet.
        return ()


def _is_made_by_namedtuple(cls: type, name: str) -> bool:
    """Libraries take a named tuple apart through these, though its own code may name none."""
    fields = vars(cls).get("_fields") if issubclass(cls, tuple) else None
    return isinstance(fields, tuple) and (name in fields or name in _NAMEDTUPLE)


def _is_sunder(name: str) -> bool:
    return name[0] == name[-1] == "_" and name[1:2] != "_"
