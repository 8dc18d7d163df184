"""The result shapes of the commonest layers. torch's own rules take a tenth of a second each."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from offramp_export.internals.symbolic import floor_divided
from offramp_export.trace.tape import Step, Value

Shape = tuple[Any, ...]

_LIKE_INPUT = re.compile(
    r"(batch|layer|group|instance|rms)_norm|(log_)?softmax|dropout(\dd)?|contiguous|detach|to|float"
    r"|type_as|hardswish|hardsigmoid|relu6|leaky_relu|setitem"
)
_LAST_FROM = {"linear": (1, 0), "scaled_dot_product_attention": (2, -1)}
"""Functions that change only the last size, with the argument and its axis that give that."""


def common_shape(step: Step, shape_of: Callable[[Value], Shape]) -> Shape | None:
    """The shape of a step's only result, or None if there is no rule for it here."""
    args, name = step.arguments[0], step.name.strip("_")
    if len(step.results) != 1 or not args or not isinstance(args[0], Value):
        return None
    seen, first = step.results[0].shape, shape_of(args[0])
    if _LIKE_INPUT.fullmatch(name):
        return first
    if name in _LAST_FROM and len(args) > _LAST_FROM[name][0] and args[0].shape[:-1] == seen[:-1]:
        position, dim = _LAST_FROM[name]
        return *first[:-1], shape_of(args[position])[dim]
    if re.fullmatch(r"conv\dd", name) and len(args) == 7 and len(args[1].shape) == len(seen):
        return _convolved(first, shape_of(args[1]), *args[3:6])
    if _is_pointwise(name):
        return _broadcast(seen, [(value.shape, shape_of(value)) for value in step.inputs])
    return None


@cache
def _is_pointwise(name: str) -> bool:
    """`min`, `max` and `where` also have forms that are not."""
    overloads: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    if name in ("min", "max", "where") or not hasattr(overloads, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(overloads, o).tags for o in overloads.overloads())


def _broadcast(seen: Shape, operands: list[tuple[Shape, Shape]]) -> Shape | None:
    result = []
    for dim in range(-len(seen), 0):
        fitting = [
            shape[dim]
            for had, shape in operands
            if had[dim:][:1] == (seen[dim],) and len(had) >= -dim
        ]
        if not fitting:
            return None
        result.append(next((size for size in fitting if size != 1), 1))
    return tuple(result)


def _convolved(image: Shape, kernel: Shape, *settings: Any) -> Shape | None:
    per_axis = [kernel[2:], *settings]
    if not all(
        type(numbers) is tuple
        and len(numbers) == len(kernel) - 2
        and {*map(type, numbers)} == {int}
        for numbers in per_axis
    ):
        return None
    sizes = (
        floor_divided(size + 2 * padding - dilation * (width - 1) - 1, stride) + 1
        for size, width, stride, padding, dilation in zip(image[2:], *per_axis, strict=True)
    )
    return image[0], kernel[0], *sizes
