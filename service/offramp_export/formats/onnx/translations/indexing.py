"""Reading and writing at indices."""

from __future__ import annotations

from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_scatter_reduce
from torch import Tensor

from offramp_export.formats.onnx.translations.nodes import Value, like, op
from offramp_export.formats.onnx.translations.registry import decomposes, translates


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
