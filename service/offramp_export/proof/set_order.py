"""Finds a result that depends on the order of a set of strings, which differs between processes."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from offramp.snapshot.format.surroundings import set_order
from offramp.snapshot.nesting import leaves
from offramp.snapshot.origin import is_user_module
from offramp_export.reference.compare import Tolerance
from offramp_export.refusal import Refusal, some
from offramp_export.trainer import Trainer

_HASH_SEEDS = (1, 2, 3, 4)
_MAKERS = ("set", "frozenset")
_SET_OPERATORS = ("&", "|", "-", "^")


def sets_in_use(model: nn.Module, user_code: Mapping[CodeType, dict[str, Any]]) -> list[str]:
    """The sets that the code which ran may walk, by name or by place. `in` does not walk one."""
    owners = [owner for module in model.modules() for owner in (module, type(module))]
    namespaces = [*map(vars, owners), *user_code.values()]
    stored = {name for namespace in namespaces for name in _names_of_sets(namespace, depth=2)}
    return sorted({found for code in user_code for found in _uses(code, stored)})


def check(sets: list[str], trainer: Trainer, precision: float) -> None:
    """A set cannot be given another order, so the example is run in processes where it has one."""
    theirs = trainer.surroundings
    if not sets or theirs is None or trainer.rerun is None or theirs.set_order == set_order():
        return
    runs = filter(None, map(trainer.rerun, _HASH_SEEDS))
    first, tolerance = next(runs, []), Tolerance(precision)
    for other in runs:
        if not all(tolerance.compare(*pair).passes for pair in zip(first, other, strict=False)):
            raise Refusal(
                "set_order",
                f"The result depends on the order of a set of strings ({some(sets)}). That order "
                "differs from process to process, so the worker's is not the trainer's. Keep the "
                "order that the model was trained with, by making the set a list in the trainer.",
            )


def _names_of_sets(namespace: Mapping[str, Any], depth: int) -> Iterator[str]:
    for name, value in list(namespace.items()):
        kind = type(value)
        if kind in (set, frozenset, list, tuple, dict):
            if name != "_non_persistent_buffers_set" and any(map(_is_unordered, _items(value))):
                yield name
        elif depth > 1 and not callable(value) and is_user_module(kind.__module__):
            yield from _names_of_sets(getattr(value, "__dict__", {}), depth - 1)


def _items(value: Any) -> Iterator[Any]:
    return (
        iter([value])
        if isinstance(value, set | frozenset) or len(value) > 100
        else (leaf for _, leaf in leaves(value))
    )


def _is_unordered(value: Any) -> bool:
    """Numbers hash alike in every process."""
    if type(value) not in (set, frozenset) or len(value) < 2:
        return False
    return not all(isinstance(item, int | float) for item in value)


def _uses(code: CodeType, stored: set[str]) -> Iterator[str]:
    steps = list(dis.get_instructions(code))
    has_operator = any(
        step.argrepr in _SET_OPERATORS for step in steps if step.opname == "BINARY_OP"
    )
    for step, following in pairwise(steps):
        if following.opname == "CONTAINS_OP":
            continue
        name = (
            step.argval if step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" else None
        )
        if isinstance(name, str) and name in stored:
            yield name
        elif (step.opname == "BUILD_SET" or name in _MAKERS or _is_unordered(step.argval)) or (
            name == "keys" and has_operator
        ):
            yield f"in {code.co_qualname}"
