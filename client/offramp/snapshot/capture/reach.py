"""Decides, by name, which of the user's methods, attributes and globals an export may need.

The trainer sends those, and the worker digests those for a graph's key.

The exported method is needed, and so is anything whose name needed code mentions. That errs on the
side of sending. Where it still leaves out too much, the worker holds a placeholder that raises on
use, so the job fails by name and never computes with a wrong value.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from offramp.snapshot.capture.bytecode import Mentions, blocks, strings_in
from offramp.snapshot.memo import per_class

_SMALL = 4096
"""Up to this many numbers travel even if no code mentions them. Unlike text, they are no secret."""

# Not needed on the worker: unpickling skips `__init__`, and the others have run in the trainer.
_CONSTRUCTION = frozenset({"__init__", "__init_subclass__", "__set_name__"})
_REFLECTION = frozenset({"vars", "__dict__", "dir", "eval", "exec", "__getattribute__"})
_LOOKUP = frozenset({"getattr", "hasattr", "attrgetter", "methodcaller"})
_MODULE_METHODS = frozenset(name for name, value in vars(nn.Module).items() if callable(value))


class Reach:
    """Only ever grows, so that later captures of a model start from what the first one found."""

    def __init__(self, *methods: str) -> None:
        steps = (step for method in methods for step in method.split("."))
        self._names = {"forward", *steps} | (_MODULE_METHODS - _CONSTRUCTION)
        self._library_names: set[str] = set()
        self._affixes: tuple[str, ...] = ()
        self._everything = False
        self.code: set[Mentions] = set()
        """Of all the user's code that is needed."""
        self._libraries: set[type] = set()
        self._constructed: set[type] = set()
        self._refused: set[str] = set()
        self._unnamed: set[str] = set()
        self._unconstructed: set[type] = set()

    def begin(self) -> None:
        self._refused.clear()
        self._unnamed.clear()
        self._unconstructed.clear()

    def is_settled(self) -> bool:
        """Whether everything refused since `begin` would be refused again."""
        return not (
            any(map(self._needs, self._refused))
            or any(map(self._may_name, self._unnamed))
            or self._unconstructed & self._constructed
        )

    def read_code(self, code: Mentions) -> None:
        if code in self.code:
            return
        self.code.add(code)
        used = code.globals | code.attributes
        self._names |= code.attributes | code.strings
        self._names |= {part for text in code.strings for part in text.split(".")}
        self._everything |= bool(used & _REFLECTION)
        if used & _LOOKUP:  # As in `getattr(self, f"block_{index}")`.
            pieces = (piece for text in code.strings for piece in text.split("{}"))
            self._affixes += tuple(piece.partition("%")[0] or piece for piece in pieces if piece)

    def read_value(self, value: Any) -> None:
        """Note a value that needed code can reach: it may name an attribute, or be a class."""
        self._names.update(strings_in(value))
        for cls in _classes_in(value):
            self._constructed.update(cls.__mro__)

    def read_library_class(self, cls: type) -> None:
        """A library's class may call a subclass's methods, or read a child's attributes."""
        if cls not in self._libraries:
            self._libraries.add(cls)
            self._library_names |= names_in(cls) - _CONSTRUCTION

    def read_library_code(self, code: CodeType) -> None:
        """The same for one function that is known to run."""
        self._library_names.update(code.co_names, strings_in(code.co_consts))

    def imports(self, module: str) -> bool:
        """Whether needed code may import the module as it runs."""
        last = module.rpartition(".")[2]
        statements = (each for code in self.code for each in code.imports)
        return last in self._names or any(last in each.module.split(".") for each in statements)

    def has_in_code(self, word: str) -> bool:
        """Whether needed code has it as a name or a literal, and not only reaches it as a value."""
        own = (word in code.attributes | code.globals | code.strings for code in self.code)
        return word in self._library_names or any(own)

    def reads_own(self, name: str) -> bool:
        """Whether needed code of the user's reads `self.NAME`, and not only `other.NAME`."""
        return any(name in code.own_attributes for code in self.code)

    def mentioned(self, name: str) -> bool:
        """Whether the user's own needed code mentions the name."""
        found = name in self._names
        if not found and not self._needs(name):
            self._refused.add(name)
        return found

    def needs(self, name: str) -> bool:
        needed = self._needs(name)
        if not needed:
            self._refused.add(name)
        return needed

    def may_name(self, name: str) -> bool:
        """Whether the user's own needed code mentions the name, or may compute it."""
        found = self._may_name(name)
        if not found:
            self._unnamed.add(name)
        return found

    def needs_member(self, cls: type, name: str) -> bool:
        if name == "__init__":
            if cls not in self._constructed and not _may_construct_itself(cls):
                self._unconstructed.add(cls)
                return False
            return True
        return name not in _CONSTRUCTION and self.needs(name)

    def _needs(self, name: str) -> bool:
        is_special = name.startswith("__") and name.endswith("__")
        return is_special or name in self._library_names or self._may_name(name)

    def _may_name(self, name: str) -> bool:
        return (
            self._everything
            or name in self._names
            or name.startswith(self._affixes)
            or name.endswith(self._affixes)
        )


def is_small_and_numeric(value: Any, depth: int = 2) -> bool:
    kind = type(value)
    if value is None or issubclass(kind, (int, float, complex, np.number, torch.dtype)):
        return True
    if kind is torch.Tensor:
        return bool(value.numel() <= _SMALL)
    if kind is np.ndarray:
        return bool(value.size <= _SMALL and value.dtype.kind in "biufc")
    if depth and kind in (tuple, list, torch.Size) and len(value) <= 64:
        return all(is_small_and_numeric(item, depth - 1) for item in value)
    return False


def _classes_in(value: Any, depth: int = 3) -> Iterator[type]:
    kind = type(value)
    if issubclass(kind, type):
        yield value
    elif kind is functools.partial:
        yield from _classes_in((value.func, *value.args, value.keywords), depth)
    elif depth and issubclass(kind, (dict, list, tuple)) and len(value) <= 1000:
        for item in value.values() if issubclass(kind, dict) else value:
            yield from _classes_in(item, depth - 1)


@per_class
def _may_construct_itself(cls: type) -> bool:
    """Whether holding an instance is enough to end up making another, without naming the class."""
    if issubclass(cls, nn.Module):
        return False
    if dataclasses.is_dataclass(cls) or cls.__mro__[1:] != (object,) or cls.__subclasses__():
        return True
    mentioned = {"type", "__class__", "__reduce__", "__reduce_ex__"} & names_in(cls)
    return bool(mentioned) or any(type(member) is classmethod for member in vars(cls).values())


@per_class
def names_in(cls: type) -> frozenset[str]:
    names = set(vars(cls))
    for member in vars(cls).values():
        if (code := _code_of(member)) is not None:
            for block in blocks(code):
                names.update(block.co_names, strings_in(block.co_consts))
    return frozenset(names)


def _code_of(member: Any) -> CodeType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    while isinstance(member, FunctionType) and hasattr(member, "__wrapped__"):
        member = member.__wrapped__
    return member.__code__ if isinstance(member, FunctionType) else None
