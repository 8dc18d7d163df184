"""Tensors inside any nesting of containers. Unlike torch's pytrees, this needs no registration."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


class Field(str):
    """A step that is taken with a dot. Any other step is taken with brackets."""


Steps = tuple[Any, ...]


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """Each step from a container with where it leads, or None for a leaf."""
    if isinstance(node, Tensor):
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if _is_graph(node):
        return [(Field(name), value) for name, value in node.items()]
    if isinstance(node, tuple) and hasattr(node, "__match_args__"):
        return list(zip(map(Field, node.__match_args__), node, strict=True))
    if isinstance(node, tuple | list):
        return list(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(Field(f.name), getattr(node, f.name)) for f in dataclasses.fields(node)]
    if _is_record(node):
        return [(Field(name), value) for name, value in vars(node).items()]
    return None


def _is_graph(node: Any) -> bool:
    """PyG's `Data` keeps its tensors in a store of its own, and shows them as attributes."""
    return any(
        (cls.__module__, cls.__name__) == ("torch_geometric.data.data", "Data")
        for cls in type(node).__mro__
    )


def _is_record(node: Any) -> bool:
    if callable(node) or type(node).__module__.startswith(("torch.", "transformers.")):
        return False
    return any(isinstance(value, Tensor) for value in getattr(node, "__dict__", {}).values())


def leaves(node: Any, steps: Steps = ()) -> Iterator[tuple[Steps, Any]]:
    inside = children(node)
    if inside is None:
        yield steps, node
        return
    for step, child in inside:
        yield from leaves(child, (*steps, step))


def map_tensors(node: Any, change: Callable[[Tensor], Any]) -> Any:
    """A copy of the containers with each tensor changed, in the order of `leaves`."""
    inside = children(node)
    if inside is None:
        return change(node) if isinstance(node, Tensor) else node
    return rebuilt(node, {step: map_tensors(child, change) for step, child in inside})


def rebuilt(node: Any, changed: dict[Any, Any]) -> Any:
    """A copy of a container with other children, given by step."""
    if isinstance(node, tuple | list):
        return getattr(node, "_make", type(node))(changed.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return changed
    result = copy.copy(node)
    for step, child in changed.items():
        if isinstance(step, Field) and not _is_graph(node):
            object.__setattr__(result, step, child)
        else:
            result[step] = child
    return result


def dotted(steps: Steps) -> str:
    return ".".join(map(str, steps))
