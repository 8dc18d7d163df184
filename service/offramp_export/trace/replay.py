"""Running some of a tape's steps again, at other sizes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from offramp_export.internals.arguments import substituted
from offramp_export.reference.observe import tensors_in
from offramp_export.trace.recorder import SIZES
from offramp_export.trace.tape import Step, Value

MOST_ELEMENTS = 2**24


class OutOfReach(ArithmeticError):
    """The steps fail at these sizes, or would take too much memory."""


def replay(steps: list[Step], shapes: dict[Value, list[int]]) -> Any:
    """The result of the last step.

    Args:
        steps: What to run, in order.
        shapes: For each tensor that they take and do not make, the shape of zeros to stand for it.

    Raises:
        OutOfReach: There is no result.
    """
    tensors: dict[Value, torch.Tensor] = {}
    written = {value.memory for step in steps for value in step.results if value.memory.last_write}

    def tensor(is_source: Callable[[Value], bool], value: Value) -> torch.Tensor:
        if value in tensors:
            return tensors[value]
        if value.constant is not None:
            kept = value.constant
            return tensors.setdefault(value, kept.clone() if value.memory in written else kept)
        blank = torch.zeros((), dtype=value.dtype).expand(shapes[value])
        if is_source(value) and blank.numel() > MOST_ELEMENTS:
            raise OutOfReach
        return blank.contiguous() if is_source(value) else blank

    try:
        for step in steps:
            args, kwargs = step.arguments_with(partial(tensor, step.sources.__contains__))
            result = step.function(*args, **kwargs)
            if step.name in SIZES:  # Outside a trace they are plain numbers.
                result = substituted(result, torch.tensor, int)
            results = args[:1] if step.name == "__setitem__" else tensors_in(result)
            tensors.update(zip(step.results, results, strict=False))
    except Exception as error:
        raise OutOfReach from error
    return result
