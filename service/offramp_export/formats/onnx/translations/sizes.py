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
    INT32,
    INT64,
    Value,
    cast,
    indices,
    like,
    op,
)
from offramp_export.formats.onnx.translations.registry import LEGACY, translates

_TWIN = "offramp.float64"
_ONNX_DTYPES = {None: FLOAT, 3: INT32, 4: INT64, 5: ir.DataType.FLOAT16, 6: FLOAT, 7: DOUBLE}
"""By TorchScript's numbers for them."""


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


def _with_size(operator: str, tensor: Value, number: Value, alpha: Value = 1) -> Value:
    """The stock translations of these overloads take only a constant."""
    if not isinstance(number, ir.Value):
        return NotImplemented
    number = like(number, tensor)
    return getattr(op, operator)(tensor, number if alpha == 1 else number * like(alpha, tensor))


for _name in ("add", "sub", "mul"):
    translates(f"aten::{_name}.Scalar")(partial(_with_size, _name.title()))


@translates("math::trunc")
def _trunc(number: Value) -> Value:
    return cast(_exact(number), INT64)


@translates("math::floor")
def _floor(number: Value) -> Value:
    return cast(op.Floor(_exact(number)), INT64)


@translates("math::ceil")
def _ceil(number: Value) -> Value:
    return cast(op.Ceil(_exact(number)), INT64)


@translates("aten::arange.start_step")
def _arange(start: Value, end: Value, step: Value = 1, dtype: int = -1, **_: object) -> Value:
    """onnxruntime adds the step again and again, and drifts. PyTorch multiplies, in float64."""
    if not any(map(_is_float, (start, end, step))):
        return NotImplemented
    # As vectors: the TorchScript exporter takes any scalar for a float32.
    start, end, step = (op.Reshape(_exact(each), [1]) for each in (start, end, step))
    count = cast(op.Squeeze(op.Ceil((end - start) / step)), INT64)
    exact = start + cast(indices(count), DOUBLE) * step
    return cast(exact, FLOAT if dtype in (-1, None) else ir.DataType(dtype))


def _legacy_arange(*given: Value) -> Value:
    """Only the overload with a step has seven arguments."""
    if len(given) < 7 or given[3] not in _ONNX_DTYPES:
        return NotImplemented
    return _arange(given[0], given[1], given[2], _ONNX_DTYPES[given[3]])


LEGACY["aten::arange"] = _legacy_arange
