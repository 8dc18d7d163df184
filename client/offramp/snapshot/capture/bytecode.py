"""What a piece of code mentions."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_TENSORS = ("weight", "bias", "grad")
"""After one of these, `.data` is the tensor's, and no reason to send a model's `data`."""
_LONGEST = 1024


@dataclass(frozen=True)
class Import:
    module: str
    level: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class Mentions:
    globals: frozenset[str]
    attributes: frozenset[str]
    """Those that it reads. Setting one does not need the old value."""
    strings: frozenset[str]
    imports: tuple[Import, ...]
    own_attributes: frozenset[str]
    """Those that it reads from `self`."""


@functools.lru_cache(maxsize=2**14)
def mentions(code: CodeType) -> Mentions:
    names: set[str] = set()
    attributes: set[str] = set()
    strings: set[str] = set()
    own: set[str] = set()
    imports = []
    for block in blocks(code):
        steps = [step for step in dis.get_instructions(block) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                names.add(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                owner = steps[index - 1].argval
                if not (owner in _TENSORS and step.argval == "data"):
                    attributes.add(step.argval)
                if owner == "self":
                    own.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                level, wanted = steps[index - 2].argval, steps[index - 1].argval
                imports.append(Import(step.argval, level, wanted or ()))
        strings.update(strings_in(block.co_consts))
    return Mentions(
        frozenset(names),
        frozenset(attributes),
        frozenset(strings),
        tuple(imports),
        frozenset(own),
    )


def blocks(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from blocks(constant)


def strings_in(value: object, depth: int = 3) -> Iterator[str]:
    """The one-line strings in a small container: any may name an attribute."""
    if type(value) is str:
        if len(value) <= _LONGEST and "\n" not in value:
            yield value
    elif depth and issubclass(type(value), (tuple, list, set, frozenset, dict)):
        assert isinstance(value, tuple | list | set | frozenset | dict)
        if len(value) <= 1000:
            for item in (*value, *value.values()) if isinstance(value, dict) else value:
                yield from strings_in(item, depth - 1)
