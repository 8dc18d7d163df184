"""Pooling. The stock translations fix adaptive windows at the example's size."""

from __future__ import annotations

from collections.abc import Sequence

from offramp_export.formats.onnx.translations.nodes import (
    INT64,
    Value,
    along,
    cast,
    indices,
    like,
    multiply_along,
    op,
    size_of,
)
from offramp_export.formats.onnx.translations.registry import translates


def _even_window(x: Value, counts: Sequence[Value]) -> list[int] | None:
    """The window of a plain pooling that does the same, if the sizes are fixed and divide."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if x.rank == len(counts) + 2 and all(
        type(s) is type(n) is int and s % n == 0 for s, n in pairs
    ):
        return [size // count for size, count in pairs]
    return None


def _windows(size: Value, count: Value) -> tuple[Value, Value]:
    """Window j runs from floor(j * size / count) to ceil((j + 1) * size / count)."""
    low, count = indices(count) * size, op.Max(cast(count, INT64), 1)  # There may be none.
    return low / count, (low + size + count - 1) / count


@translates("aten::_adaptive_avg_pool2d", "aten::_adaptive_avg_pool3d")
def _adaptive_average(x: Value, counts: Sequence[Value]) -> Value:
    if window := _even_window(x, counts):
        return op.AveragePool(x, kernel_shape=window, strides=window)
    result = x
    for axis, count in enumerate(counts, x.rank - len(counts)):
        size = size_of(x, axis)
        start, end = _windows(size, count)
        position = along(indices(size), 1)
        weights = like(op.And(position >= start, position < end), x) / like(end - start, x)
        result = multiply_along(result, axis, x.rank, weights)
    return result


@translates("aten::adaptive_max_pool2d", "aten::adaptive_max_pool3d")
def _adaptive_max(x: Value, counts: Sequence[Value]) -> tuple[Value, Value]:
    first = x.rank - len(counts)
    plane = op.Shape(x, start=first)
    places = op.Reshape(indices(op.ReduceProd(plane, keepdims=0)), plane)
    values, places = x, op.Expand(places, op.Shape(x))
    # From the last axis, so that of equal values the first in memory wins.
    for axis, count in reversed(list(enumerate(counts, first))):
        start, end = _windows(size_of(x, axis), count)
        offsets = indices(op.ReduceMax(end - start, keepdims=0))
        members = op.Min(along(start, 1) + offsets, along(end - 1, 1))  # A short window repeats.
        values, places = (op.Gather(tensor, members, axis=axis) for tensor in (values, places))
        best = op.ArgMax(values, axis=axis + 1)
        places = op.Squeeze(op.GatherElements(places, best, axis=axis + 1), [axis + 1])
        values = op.ReduceMax(values, [axis + 1], keepdims=0)
    if window := _even_window(x, counts):
        values = op.MaxPool(x, kernel_shape=window, strides=window)[0]
    return values, places
