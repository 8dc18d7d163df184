"""Sorting, and what is read from a sorted tensor."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offramp_export.formats.onnx.translations.nodes import (
    DOUBLE,
    INT32,
    INT64,
    Value,
    bit_length,
    cast,
    like,
    loop,
    op,
    size_of,
)
from offramp_export.formats.onnx.translations.registry import (
    LEGACY,
    decomposes,
    translates,
)


@translates("aten::topk")
def _topk(
    x: Value, k: Value, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    """Of equal elements, TopK puts the one with the lower index first."""
    if x.rank == 0:
        return op.Identity(x), cast(0, INT64)
    keys = x
    if x.dtype is not None and x.dtype.is_floating_point():
        keys = op.Where(op.IsNaN(x), like(math.inf, x), x)  # TopK has no place for NaN.
    elif x.dtype is not None:
        keys = cast(x, INT64)  # onnxruntime does not sort booleans or bytes.
    _, order = op.TopK(keys, op.Reshape(k, [1]), axis=dim, largest=int(largest), sorted=1)
    return op.GatherElements(x, order, axis=dim), order


@translates("aten::sort")
def _sort(x: Value, dim: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return _topk(x, 1 if x.rank == 0 else size_of(x, dim), dim, descending)


@translates("aten::sort.stable")
def _stable_sort(x: Value, stable: Any = True, dim: int = -1, descending: bool = False) -> Value:
    return _sort(x, dim, descending)


# Only the overloads with `stable` have three more arguments.
LEGACY["aten::sort"] = lambda x, *rest: _stable_sort(x, *rest) if rest[2:] else NotImplemented
LEGACY["aten::argsort"] = lambda x, *rest: _stable_sort(x, *rest)[1] if rest[2:] else NotImplemented


def _ranked(x: Tensor, rank: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The element of each row that sorting puts at `rank`, and where it was."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, places = (part.gather(dim, rank) for part in x.sort(dim=dim, stable=True))
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _count(mask: Tensor, dim: int) -> Tensor:
    return mask.long().sum(dim, keepdim=True)


@decomposes("aten::kthvalue")
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(x, torch.full_like(_count(x, dim), k - 1), dim, keepdim)


@decomposes("aten::nanmedian.dim")
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(x, (_count(x == x, dim) - 1).clamp(min=0) // 2, dim, keepdim)


@decomposes("aten::median.dim")
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    numbers = _count(x == x, dim)  # The first NaN follows them, and is the median if there is one.
    rank = torch.where(_count(x != x, dim) > 0, numbers, (numbers - 1) // 2)
    return _ranked(x, rank, dim, keepdim)


decomposes("aten::median")(lambda x: _median(x.flatten(), 0)[0])
decomposes("aten::nanmedian")(lambda x: _nanmedian(x.flatten(), 0)[0])


@decomposes("aten::mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.dim():
        return _ranked(x, x, dim, keepdim)
    rows = x.sort(dim=dim, stable=True).values.transpose(dim, -1)
    position = torch.arange(rows.shape[-1])
    run_start = (position * (rows != rows.roll(1, -1))).cummax(-1).values
    rank = (position - run_start).argmax(-1, keepdim=True).transpose(dim, -1)
    return _ranked(x, rank, dim, keepdim)


@translates("aten::searchsorted.Tensor", "aten::searchsorted.Scalar")
def _searchsorted(
    sequence: Value,
    values: Value,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value = None,
) -> Value:
    """PyTorch's own bisection, so that the two agree even on a sequence that is not sorted."""
    pick = op.Gather if sequence.rank == 1 else partial(op.GatherElements, axis=-1)
    if getattr(values, "dtype", None) != sequence.dtype:
        sequence, values = cast(sequence, DOUBLE), cast(values, DOUBLE)
    if sorter is not None:
        sequence = op.GatherElements(sequence, sorter, axis=-1)
    length = size_of(sequence, -1)

    def halve(_: Value, low: Value, high: Value) -> tuple[Value, Value]:
        middle = (low + high) / 2
        found = pick(sequence, op.Min(middle, length - 1))
        below = found > values if right or side == "right" else found >= values
        above = op.And(op.Not(below), low < high)
        return op.Where(above, middle + 1, low), op.Where(above, high, middle)

    bounds = (cast(op.Expand(bound, op.Shape(values)), INT64) for bound in (0, length))
    low, _ = loop(bit_length(length), halve, *bounds)
    return cast(low, INT32 if out_int32 else INT64)


def _extreme(reduction: str, x: Value, dim: Any = (), keepdim: bool = False) -> Value:
    """The stock translation insists on `dim`."""
    return getattr(op, reduction)(x, dim if x.rank and dim else None, keepdims=int(keepdim))


translates("aten::amax")(partial(_extreme, "ReduceMax"))
translates("aten::amin")(partial(_extreme, "ReduceMin"))


@decomposes("aten::_is_all_true")
def _is_all_true(x: Tensor) -> Tensor:
    """A library's checks of its inputs call it."""
    return x.all()
