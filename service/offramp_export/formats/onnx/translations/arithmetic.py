"""Elementwise operators whose textbook formula overflows, rounds, or fails at zero."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor

from offramp_export.formats.onnx.translations.nodes import INT64, Value, cast, like, op
from offramp_export.formats.onnx.translations.registry import LEGACY, decomposes, translates


@translates("aten::signbit", "prims::signbit")
def _has_minus_sign(x: Value) -> Value:
    if x.dtype is not None and not x.dtype.is_floating_point():
        return NotImplemented
    return x + op.Reciprocal(x) < like(0, x)  # Only its reciprocal tells -0 from 0.


@translates("aten::atan2", legacy=True)
def _atan2(y: Value, x: Value) -> Value:
    x = like(x, y)
    slope = op.Where(op.Equal(op.Abs(y), op.Abs(x)), op.Sign(y) * op.Sign(x), y / x)
    half_turn = op.Where(_has_minus_sign(y), like(-math.pi, y), like(math.pi, y))
    return op.Atan(slope) + op.Where(_has_minus_sign(x), half_turn, like(0, y))


@translates("aten::log1p", "prims::log1p", legacy=True)
def _log1p(x: Value) -> Value:
    near_zero = op.Abs(x) < like(0.5, x)
    return op.Where(near_zero, _log1p_finite(x, x), op.Log(like(1, x) + x))


@translates("aten::expm1", "aten::special_expm1", "prims::expm1", legacy=True)
def _expm1(x: Value) -> Value:
    one, power = like(1, x), op.Exp(x)
    # Only its last operand comes through onnxruntime's Where with the sign of a zero.
    return op.Where(op.Abs(x) >= one, power - one, op.Tanh(x / like(2, x)) * (power + one))


def _log1p_finite(x: Value, kind: Value) -> Value:
    """log(1 + x) where that is finite, in the dtype of `kind`."""
    one = like(1, kind)
    total = one + x
    # The second term restores the digits that the sum rounded away.
    return op.Log(total) + (x - (total - one)) / total


@translates("aten::log_sigmoid", legacy=True)
def _log_sigmoid(x: Value) -> Value:
    return op.Min(x, like(0, x)) - _log1p_finite(op.Exp(-op.Abs(x)), x)


@translates("aten::logaddexp")
def log_add_exp(a: Value, b: Value) -> Value:
    gap = op.Where(op.Equal(a, b), like(0, a), op.Abs(a - b))  # Two infinities have no difference.
    return op.Max(a, b) + _log1p_finite(op.Exp(-gap), a)


@decomposes("aten::logaddexp2")
def _log_add_exp2(a: Tensor, b: Tensor) -> Tensor:
    return torch.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@translates("aten::fmod.Tensor", "aten::fmod.Scalar")
def _fmod(a: Value, b: Value) -> Value:
    b = like(b, a)
    # onnxruntime takes this remainder of integers in floating point.
    return a - a / b * b if a.dtype.is_integer() else op.Mod(a, b, fmod=1)


def _rounded_up(rest: Value, b: Value) -> Value:
    """Whether a division towards zero that left `rest` gave more than the floor."""
    return op.Sign(rest) * op.Sign(b) < like(0, b)


@translates("aten::remainder.Tensor", "aten::remainder.Scalar")
def _remainder(a: Value, b: Value) -> Value:
    """The stock `a - floor(a / b) * b` is all rounding once a float is large."""
    b = like(b, a)
    if a.dtype.is_integer():
        return op.Mod(a, b)
    rest = _fmod(a, b)
    return op.Where(_rounded_up(rest, b), rest + b, rest)


@translates("aten::floor_divide", "aten::floor_divide.Scalar")
def _floor_divide(a: Value, b: Value) -> Value:
    b = like(b, a)
    if a.dtype.is_integer():  # Subtracting the remainder first could overflow.
        return a / b - like(_rounded_up(_fmod(a, b), b), a) if a.dtype.is_signed() else a / b
    rest = _fmod(a, b)  # 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    quotient = op.Round((a - rest) / b) - like(_rounded_up(rest, b), a)
    return op.Where(op.Equal(b, like(0, a)), a / b, quotient)


@translates("aten::div.Tensor_mode", "aten::div.Scalar_mode")
def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    """The stock translation divides integers as float32, which holds only 24 bits."""
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    if not rounding_mode:
        return NotImplemented
    quotient = a / like(b, a)
    if a.dtype.is_integer():
        return quotient
    return op.Where(quotient > like(0, a), op.Floor(quotient), op.Ceil(quotient))


def _promoting(translate: Callable[..., Value]) -> Callable[..., Value]:
    """For the TorchScript exporter, which leaves the operands' dtypes to each translation."""

    def promoted(a: Value, b: Value, *others: Value) -> Value:
        if others == (None,) or (translate is _divide and not others):
            return NotImplemented  # A true division.
        operands = [_example_of(each) for each in (a, b)]
        dtype = from_torch_dtype(torch.result_type(*operands))
        return translate(cast(a, dtype), cast(b, dtype), *others)

    return promoted


def _example_of(operand: Value) -> Any:
    if not isinstance(operand, ir.Value):
        return operand
    if operand.dtype is None:
        raise NotImplementedError("a division of a tensor whose dtype is not known")
    is_scalar = operand.shape is not None and not len(operand.shape)
    return torch.ones(() if is_scalar else (1,), dtype=to_torch_dtype(operand.dtype))


for _name, _translate in {
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "div": _divide,
}.items():
    LEGACY[f"aten::{_name}"] = _promoting(_translate)


def _shift_right(a: Value, places: Value) -> Value:
    """That exporter divides, which rounds a negative number up. 2 ** 63 takes two steps."""
    wide, places, two, most = (cast(each, INT64) for each in (a, places, 2, 63))
    places = op.Where(places < cast(0, INT64), most, op.Min(places, most))
    for part in (places / two, places - places / two):
        divisor = op.Pow(two, part)
        wide = op.Div(op.Sub(wide, op.Mod(wide, divisor)), divisor)
    return like(wide, a)


LEGACY["aten::__rshift_"] = LEGACY["aten::bitwise_right_shift"] = _shift_right


@decomposes("aten::fmax")
def _fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | (b != b), a, b)


@decomposes("aten::fmin")
def _fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a < b) | (b != b), a, b)


@decomposes("aten::hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    return (a.double().square() + b.double().square()).sqrt().to(torch.result_type(a, b))
