"""Running products and extremes, for an axis of any length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import onnx_ir as ir

from offramp_export.formats.onnx.translations.arithmetic import log_add_exp
from offramp_export.formats.onnx.translations.nodes import (
    DOUBLE,
    INT64,
    Value,
    along,
    bit_length,
    cast,
    indices,
    like,
    loop,
    op,
    size_of,
)
from offramp_export.formats.onnx.translations.registry import LEGACY, translates

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def _positions(x: Value, dim: int) -> Value:
    return along(indices(size_of(x, dim)), x.rank - 1 - dim % x.rank)


def _scan(x: Value, dim: int, combine: Combine, *state: Value) -> Sequence[Value]:
    """Combine each element with the one 1, 2, 4... places before it, until it covers them all."""
    if x.rank == 0:
        return [op.Identity(value) for value in state]
    length, positions = size_of(x, dim), _positions(x, dim)

    def step(_: Value, reach: Value, *later: Value) -> list[Value]:
        before = op.Max(indices(length) - reach, 0)
        combined = combine([like(op.Gather(v, before, axis=dim), v) for v in later], later)
        return [reach * 2, *map(partial(op.Where, positions >= reach), combined, later)]

    return loop(bit_length(length), step, cast(1, INT64), *state)[1:]


def _widened(x: Value) -> Value:
    """PyTorch accumulates in 64 bits too."""
    return cast(x, DOUBLE if x.dtype.is_floating_point() else INT64)


@translates("aten::cumprod")
def _cumprod(x: Value, dim: int, dtype: int = -1) -> Value:
    start = x if dtype == -1 else cast(x, ir.DataType(dtype))
    (product,) = _scan(x, dim, lambda a, b: [a[0] * b[0]], _widened(start))
    return product if dtype == -1 and not x.dtype.is_floating_point() else like(product, start)


@translates("aten::logcumsumexp")
def _logcumsumexp(x: Value, dim: int) -> Value:
    """The stock translation subtracts the row's maximum, and earlier elements then underflow."""
    return like(_scan(x, dim, lambda a, b: [log_add_exp(a[0], b[0])], _widened(x))[0], x)


def _running_extreme(wins: str, x: Value, dim: int) -> tuple[Value, Value]:
    def combine(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
        replaces = getattr(op, wins)(later[0], earlier[0])
        if x.dtype.is_floating_point():
            replaces = op.Or(replaces, op.IsNaN(later[0]))
        return list(map(partial(op.Where, replaces), later, earlier))

    places = op.Expand(_positions(x, dim), op.Shape(x)) if x.rank else 0
    values, places = _scan(x, dim, combine, _widened(x), cast(places, INT64))
    return like(values, x), places


translates("aten::cummax")(partial(_running_extreme, "GreaterOrEqual"))
translates("aten::cummin")(partial(_running_extreme, "LessOrEqual"))


def _diff(x: Value, times: int, dim: int, before: Value, after: Value) -> Value:
    """Transformers calls it in every decoder, to look for packed sequences."""
    x = op.Concat(*(part for part in (before, x, after) if part is not None), axis=dim)
    for _ in range(times):
        x = op.Sub(op.Slice(x, [1], [2**62], [dim]), op.Slice(x, [0], [-1], [dim]))
    return x


LEGACY["aten::diff"] = _diff
