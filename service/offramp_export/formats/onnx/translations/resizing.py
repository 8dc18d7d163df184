"""`interpolate`, wherever ONNX's Resize picks other pixels than PyTorch.

Resize divides by a float32 scale where PyTorch multiplies by its inverse, and it computes the
output's size in float32. Both matter at a few sizes only, which no probe need hit. So those calls
gather their pixels, axis by axis, at the positions that PyTorch computes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.translations.nodes import (
    DOUBLE,
    FLOAT,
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
from offramp_export.formats.onnx.translations.registry import LEGACY, translates

_LARGEST_WHOLE_SCALE = 16  # In float32, 41 * (1 / 41) is below 1.
_SMALL_OUTPUT = 128  # Up to this height plus width, PyTorch uses another kernel for `nearest`.

Scales = Sequence[float | None]


def _resize(
    mode: str, x: Value, counts: Sequence[Value] | None, scales: Scales, align: bool
) -> Value:
    rank = len(scales) + 2
    counts = [cast(count, INT64) for count in counts or _scaled_sizes(x, scales)]
    result = x
    for axis, count, scale in zip(range(2, rank), counts, scales, strict=True):
        length = size_of(x, axis)
        n, m = cast(length, FLOAT), cast(count, FLOAT)
        step = cast(1 / scale, FLOAT) if scale else n / m
        # Some kernels ignore the scale if it leaves the size as it was, or doubles it.
        if scale and mode in ("linear", "linear-aa", "cubic-aa"):
            step = op.Where(op.Equal(length, count), 1.0, step)
        if scale and mode == "nearest" and rank == 4:
            whole = op.Or(op.Equal(length, count), op.Equal(length * 2, count))
            step = op.Where(op.And(whole, counts[0] + counts[1] < _SMALL_OUTPUT + 1), n / m, step)
        if align:
            step = (n - 1.0) / op.Max(m - 1.0, 1.0)
        position = cast(indices(count), FLOAT)
        edges, centres = step * position, step * (position + 0.5)
        if mode.startswith("nearest"):
            result = _pixels(result, axis, op.Floor(edges if mode == "nearest" else centres), n)
        elif mode.endswith("aa"):
            filters = like(_filters(mode, centres, step, length), x)
            result = multiply_along(result, axis, rank, filters)
        else:
            source, terms = edges if align else centres - 0.5, []
            for offset in (0.0, 1.0) if mode == "linear" else (-1.0, 0.0, 1.0, 2.0):
                tap = op.Floor(source) + offset
                weight = like(along(_weight(mode, source - tap), rank - 1 - axis), x)
                terms.append(_pixels(result, axis, tap, n) * weight)
            result = sum(terms[1:], terms[0])
    return result


def _scaled_sizes(x: Value, scales: Scales) -> list[Value]:
    """As vectors, since the TorchScript exporter narrows a scalar to float32."""
    sizes = cast(op.Gather(op.Shape(x), list(range(2, len(scales) + 2))), DOUBLE)
    scaled = cast(op.Floor(sizes * cast(list(scales), DOUBLE)), INT64)
    return [op.Gather(scaled, index) for index in range(len(scales))]


def _pixels(x: Value, axis: int, positions: Value, length: Value) -> Value:
    return op.Gather(x, cast(op.Max(op.Min(positions, length - 1.0), 0.0), INT64), axis=axis)


def _weight(mode: str, offset: Value) -> Value:
    """A triangle, or the cubic convolution kernel."""
    d = op.Abs(offset)
    if mode.startswith("linear"):
        return op.Max(-d + 1.0, 0.0)
    a = -0.5 if mode.endswith("aa") else -0.75
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1.0, (((d - 5.0) * d + 8.0) * d - 4.0) * a
    return op.Where(d < 1.0, near, op.Where(d < 2.0, far, 0.0))


def _filters(mode: str, centres: Value, step: Value, length: Value) -> Value:
    """For antialiasing, a matrix with the share of each input pixel in each output pixel."""
    pixels = along(cast(indices(length), FLOAT) + 0.5, 1)
    weights = _weight(mode, (pixels - centres) / op.Max(step, 1.0))
    return weights / op.ReduceSum(weights, [0])


def _resize_is_exact(mode: str, x: Value, counts: Any, scales: Scales, align: bool) -> bool:
    if mode == "nearest-exact" or (align and mode.endswith("aa")):
        return False
    if not all(scales):
        if mode != "nearest":
            return True
        lengths = x.shape[2:] if x.shape is not None else [None] * len(scales)
        scales = [
            m / n if type(m) is type(n) is int else None
            for n, m in zip(lengths, counts, strict=True)
        ]
    whole = range(1, _LARGEST_WHOLE_SCALE + 1)
    # Given sizes as well, the stock translations ignore the scales.
    return all(s in whole or (s and counts is None and math.log2(s).is_integer()) for s in scales)


def _interpolate(mode: str, x: Value, counts: Any, scales: Scales, align: bool) -> Value:
    if counts is not None and not isinstance(counts, Sequence):  # A vector, in a script.
        counts = [op.Gather(counts, index) for index in range(len(scales))]
    if _resize_is_exact(mode, x, counts, scales, align):
        return NotImplemented
    return _resize(mode, x, counts, scales, align)


def _upsample(mode: str, axes: int, x: Value, counts: Any, *rest: Any) -> Value:
    """Takes both overloads: one has a list of scales, and the other an argument for each."""
    align, *scales = (False, *rest) if mode.startswith("nearest") else rest
    if scales and isinstance(scales[0], Sequence):
        scales = list(scales[0])
    return _interpolate(mode, x, counts, [*scales, *[None] * (axes - len(scales))], bool(align))


for _name, _mode, _axes in (
    *((f"upsample_nearest{n}d", "nearest", n) for n in (1, 2, 3)),
    *((f"_upsample_nearest_exact{n}d", "nearest-exact", n) for n in (1, 2, 3)),
    ("upsample_linear1d", "linear", 1),
    ("upsample_bilinear2d", "linear", 2),
    ("upsample_trilinear3d", "linear", 3),
    ("upsample_bicubic2d", "cubic", 2),
    ("_upsample_bilinear2d_aa", "linear-aa", 2),
    ("_upsample_bicubic2d_aa", "cubic-aa", 2),
):
    _translation = partial(_upsample, _mode, _axes)
    translates(f"aten::{_name}", legacy=True)(_translation)
    if _mode in ("nearest", "linear", "cubic") and _name != "upsample_linear1d":
        translates(f"aten::{_name}.vec")(_translation)  # The others have no stock translation.


@translates("aten::upsample_linear1d.vec")
def _linear(x: Value, counts: Any, align: bool, scales: Scales | None) -> Value:
    return _resize("linear", x, counts, scales or [None], align)


def _scripted(
    x: Value, size: Any, scale: Any, mode: str, align: Any, recompute: Any, antialias: Any = False
) -> Value:
    """TorchScript compiles `interpolate` to one operator, with the function's own arguments."""
    given = scale if isinstance(scale, Sequence) else [scale]
    if mode == "area" or any(isinstance(factor, ir.Value) for factor in given):
        return NotImplemented
    axes = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode)
    axes = axes or next((len(v) for v in (size, scale) if isinstance(v, Sequence)), None)
    axes = axes or len(x.shape) - 2
    mode = mode.removeprefix("bi").removeprefix("tri") + ("-aa" if antialias else "")
    scales = scale if isinstance(scale, Sequence) else [scale] * axes
    if isinstance(size, int) or getattr(size, "rank", None) == 0:
        size = [size] * axes
    if recompute and size is None and not _resize_is_exact(mode, x, [], scales, bool(align)):
        return _resize(mode, x, _scaled_sizes(x, scales), [None] * axes, bool(align))
    return _interpolate(mode, x, size, scales, bool(align))


LEGACY["aten::__interpolate"] = _scripted
