"""Reading and writing at indices."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_scatter_reduce
from torch import Tensor

from offramp_export.formats.onnx.translations.nodes import (
    DOUBLE,
    FLOAT,
    INT64,
    Value,
    cast,
    like,
    op,
)
from offramp_export.formats.onnx.translations.registry import decomposes, translates
from offramp_export.internals import traced_value


@translates("aten::scatter_reduce.two")
def _scatter_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    """The stock translation of a mean keeps one of the values that share an index."""
    if reduce != "mean":
        return NotImplemented
    scatter: Any = aten_scatter_reduce
    one = like(1, x)
    counts = op.ScatterElements(
        op.Expand(like(int(include_self), x), op.Shape(x)),
        index,
        op.Expand(one, op.Shape(index)),
        axis=dim,
        reduction="add",
    )
    return scatter(x, dim, index, source, "sum", include_self) / op.Max(counts, one)


@decomposes("aten::scatter.reduce", "aten::scatter.value_reduce")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@decomposes("aten::index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    shape = [-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]
    index = index.long().view(shape).expand_as(source)
    return x.scatter_reduce(dim, index, source, reduce, include_self=include_self)


@decomposes("aten::put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@decomposes("aten::diagonal_scatter")
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """What an assignment to `x.diagonal()` becomes."""
    places = torch.arange(x.numel()).view(x.shape).diagonal(offset, dim1, dim2)
    return _put(x, places, source)


@translates("aten::masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    x, mask = op.Expand(x, op.Shape(mask)), op.Expand(mask, op.Shape(x))
    return op.Compress(x, op.Reshape(mask, [-1]))


@translates("aten::bincount", legacy=True)
def _bincount(x: Value, weights: Value = None, minlength: Value = 0) -> Value:
    x = cast(x, INT64)
    least = op.Reshape(cast(minlength, INT64), [1])
    length = op.ReduceMax(op.Concat(x + cast(1, INT64), least, axis=0))
    dtype = INT64 if weights is None else FLOAT if weights.dtype == FLOAT else DOUBLE
    added = op.Expand(cast(1 if weights is None else weights, dtype), op.Shape(x))
    # PyTorch raises for a negative number, which would count from the end here.
    places = op.Where(x < cast(0, INT64), length, x)
    return op.ScatterElements(op.Expand(cast(0, dtype), length), places, added, reduction="add")


@decomposes("aten::as_strided")
def _as_strided(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    """Strides address the memory. The stock translation takes that to hold `x` row by row."""
    order = sorted(range(x.dim()), key=lambda dim: -traced_value(x.stride()[dim]))
    offset = traced_value(x.storage_offset()) if storage_offset is not None else 0
    if x.is_contiguous() and not offset:
        return NotImplemented
    if not (in_memory := x.permute(order)).is_contiguous():
        raise NotImplementedError("as_strided of a tensor with gaps")
    start = None if storage_offset is None else storage_offset - x.storage_offset()
    return in_memory.clone(memory_format=torch.contiguous_format).as_strided(size, stride, start)


@decomposes("aten::diagonal", "aten::diagonal_copy")
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The stock translation multiplies by an identity matrix, which spreads infinities and NaN."""
    planes = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = torch.arange(torch.sym_min(*planes.shape[-2:]))
    return planes[..., places, places]


@decomposes("aten::histc")
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Mixtures of experts count each expert's tokens with it."""
    values = x.flatten()
    low: Any = min
    high: Any = max
    if min == max:
        is_point = (values.min() == values.max()).to(x.dtype)
        low, high = values.min() - is_point, values.max() + is_point
    places = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return x.new_zeros(bins).scatter_add(
        0, places, ((values >= low) & (values <= high)).to(x.dtype)
    )


@decomposes("aten::split.Tensor")
def _split(x: Tensor, split_size: Any, dim: int = 0) -> Any:
    """With a dynamic size the stock translation makes a sequence, on which its optimizer fails."""
    if isinstance(split_size, int):
        return NotImplemented
    count = int((x.shape[dim] + split_size - 1) // split_size)
    ends = [at * split_size for at in range(count + 1)]
    return [torch.ops.aten.slice(x, dim, *pair) for pair in pairwise(ends)]
