"""What one eager call does, seen operator by operator."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
from offramp_export.internals.widened import as_held
from offramp_export.refusal import place


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an operator's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, slice):
        yield from tensors_in((value.start, value.stop))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def address(tensor: Tensor) -> int:
    return as_held(tensor).data_ptr() if tensor.layout == torch.strided else id(tensor)


class Observation(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = 0
        """Elements computed. Unlike a time it is the same on any worker, and so are the probes."""
        self.read: set[int] = set()
        """The address of every tensor that an operator took."""
        self.dtypes: set[torch.dtype] = set()
        self.table_sizes: dict[int, int] = {}
        """For the address of indices, the rows of the smallest embedding that they index."""
        self.fills_infinity = False
        """Whether an operator was given +inf as a number, and so the model means to have it."""
        self.first_draw = ""
        """The first operator that drew random numbers, with its line."""

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.read.update(map(address, tensors_in(args)))
        self.fills_infinity |= any(type(each) is float and each == math.inf for each in args)
        may_draw = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
        before = torch.get_rng_state() if may_draw and not self.first_draw else None
        result = operator(*args, **kwargs)
        if before is not None and (
            kwargs.get("generator") or not torch.equal(before, torch.get_rng_state())
        ):
            self.first_draw = f"{name}{place()}"
        if name == "embedding":
            indices, rows = address(args[1]), len(args[0])
            self.table_sizes[indices] = min(rows, self.table_sizes.get(indices, rows))
        if "scaled_dot_product" in name:  # The scores are computed, though never stored.
            self.work += args[0].shape[:-1].numel() * args[1].shape[-2]
        if not getattr(operator, "is_view", False):
            for tensor in tensors_in(result):
                self.work += tensor.numel()
                self.dtypes.add(tensor.dtype)
        return result
