"""Python's arithmetic on sizes, such as `int(height * 0.7)`.

Python computes in float64 and the stock translations in float32, so at a few sizes they round to
different integers. The exporter insists on float32 values, and each carries its float64 twin.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from offramp_export.formats.onnx.translations.nodes import (
    DOUBLE,
    FLOAT,
    INT64,
    Value,
    cast,
    op,
)
from offramp_export.formats.onnx.translations.registry import translates

_TWIN = "offramp.float64"


def _exact(number: Value) -> Value:
    if isinstance(number, ir.Value) and _TWIN in number.meta:
        return number.meta[_TWIN]
    return cast(number, DOUBLE)


def _is_float(number: Value) -> bool:
    return isinstance(number, float) or getattr(number, "dtype", None) == FLOAT


def _arithmetic(operator: str, a: Value, b: Value) -> Value:
    if operator != "Div" and not (_is_float(a) or _is_float(b)):
        return NotImplemented
    exact = getattr(op, operator)(_exact(a), _exact(b))
    result = cast(exact, FLOAT)
    result.meta[_TWIN] = exact
    return result


for _name, _operator in {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div"}.items():
    translates(f"_operator::{_name}")(partial(_arithmetic, _operator))


@translates("math::trunc")
def _trunc(number: Value) -> Value:
    return cast(_exact(number), INT64)


@translates("math::floor")
def _floor(number: Value) -> Value:
    return cast(op.Floor(_exact(number)), INT64)


@translates("math::ceil")
def _ceil(number: Value) -> Value:
    return cast(op.Ceil(_exact(number)), INT64)
