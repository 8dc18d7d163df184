"""A float32 weight that is held in bfloat16, and widened only for the operator that reads it."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_COLUMNS = 512  # A block of so many stays in the cache between its widening and its product.
_aten = torch.ops.aten


def mapped(tensor: Tensor, folder: Path) -> Tensor:
    """A copy that lies in a file, as the weights do, so the kernel can take its memory back."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        flat = torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype)
    return flat.view(tensor.shape)


@dataclass
class _Memory:
    """What a weight and its views share. The first write to any of them widens it for good."""

    tensor: Tensor
    scratch: Path

    def widen(self) -> None:
        if self.tensor.dtype != torch.float32:
            self.tensor = mapped(self.tensor.float(), self.scratch)


class Widened(Tensor):
    _memory: _Memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, memory: _Memory, like: Tensor) -> Self:
        place = like.shape, like.stride(), like.storage_offset()
        self: Self = Tensor._make_wrapper_subclass(cls, *place, dtype=torch.float32)
        self._memory = memory
        return self

    @staticmethod
    def replace(parameter: nn.Parameter, scratch: Path) -> bool:
        """In place, so that ties hold. Torch cannot do that to one which a view or an RNN holds."""
        held = parameter.data.clone() if parameter.storage_offset() else parameter.data.contiguous()
        wide = nn.Parameter(Widened(_Memory(held, scratch), held), parameter.requires_grad)
        vars(wide).update(vars(parameter))
        try:
            torch.utils.swap_tensors(parameter, wide)
        except RuntimeError:
            return False
        return True

    @property
    def held(self) -> Tensor:
        return self._in(self._memory.tensor)

    def _in(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _value(self) -> Tensor:
        whole = self._memory.tensor
        return self._in(whole.float()) if self.numel() > whole.numel() else self.held.float()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Torch's own would change the shell, and leave the values as they were."""
        if value.shape != self.shape:
            raise NotImplementedError("a weight of this size cannot take another shape")
        self.detach().copy_(value)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"a weight of this size cannot take {func}")
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # In inference mode, `reshape` arrives whole, and may be no view.
        if func.is_view and func is not _aten.view.dtype:
            views = func(args[0].held, *args[1:], **kwargs)
            with torch.inference_mode(False):
                return tree_map_only(Tensor, lambda view: cls(args[0]._memory, view), views)
        if func in (_aten.mm.default, _aten.addmm.default) and isinstance(args[-1], cls):
            return _product(func, args, kwargs)
        if func is _aten.embedding.default and not isinstance(args[1], cls):
            return func(args[0].held, *args[1:], **kwargs).float()
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        for each in func._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                tree_map_only(cls, lambda t: t._memory.widen(), (given | kwargs).get(each.name))
        args, kwargs = tree_map_only(cls, cls._value, (args, kwargs))
        return func(*args, **kwargs)


def _product(func: Any, args: Any, kwargs: Any) -> Tensor:
    *biases, rows = tree_map_only(Widened, Widened._value, args[:-1])
    weight = args[-1].held
    result: Tensor = rows.new_empty(len(rows), weight.shape[1])
    for start in range(0, weight.shape[1], _COLUMNS):
        block = slice(None), slice(start, start + _COLUMNS)
        parts = (bias.expand_as(result)[block] for bias in biases)
        result[block] = func(*parts, rows, _wide(weight[block]), **kwargs)
    return result


def _wide(block: Tensor) -> Tensor:
    """It lasts until the next call. New memory for each would fill the heap with holes."""
    room = _room(len(block))[: block.numel()]
    is_transposed = block.stride(0) < block.stride(1)
    return (room.view(block.T.shape).T if is_transposed else room.view(block.shape)).copy_(block)


@cache
def _room(rows: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(rows * _COLUMNS, dtype=torch.float32)


def as_held(tensor: Tensor) -> Tensor:
    """The same values, in the memory that has them."""
    return tensor.held if isinstance(tensor, Widened) else tensor
