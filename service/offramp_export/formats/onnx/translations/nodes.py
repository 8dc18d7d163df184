"""What translations build ONNX nodes with."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript import opset18

from offramp_export.formats.onnx.internals import add_node, new_value, recording

op: Any = opset18

Value = Any
"""A tensor in the graph. Arithmetic and comparisons on it add nodes."""

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def cast(value: Value | float | list[float], dtype: ir.DataType) -> Value:
    """A value or a number in `dtype`. A bare Python float in a node would become a float32."""
    if not isinstance(value, ir.Value):
        result = op.Constant(value=ir.tensor(value, dtype=dtype))
    else:
        result = value if value.dtype == dtype else op.Cast(value, to=dtype)
    result.dtype = dtype
    return result


def like(value: Value | float, other: Value) -> Value:
    """A value or a number in the dtype of `other`, which need not be known yet."""
    if other.dtype is not None:
        return cast(value, other.dtype)
    return op.CastLike(value if isinstance(value, ir.Value) else cast(value, DOUBLE), other)


def size_of(tensor: Value, axis: int) -> Value:
    return cast(op.Gather(op.Shape(tensor), axis), INT64)


def indices(count: Value | int) -> Value:
    return cast(op.Range(0, count, 1), INT64)


def along(vector: Value, axes_after: int) -> Value:
    """Shape a vector so that it broadcasts along the axis that has `axes_after` after it."""
    return op.Reshape(vector, [-1] + [1] * axes_after) if axes_after else vector


def multiply_along(tensor: Value, axis: int, rank: int, matrix: Value) -> Value:
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return op.Transpose(op.MatMul(op.Transpose(tensor, perm=order), matrix), perm=order)


def bit_length(number: Value) -> Value:
    """How many halvings bring `number` to zero."""
    digits = op.Log(cast(number, DOUBLE) + 0.5) / cast(math.log(2), DOUBLE)
    return cast(op.Ceil(digits), INT64)


def loop(count: Value, step: Callable[..., Sequence[Value]], *state: Value) -> list[Value]:
    """Replace the state by `step(iteration, *state)`, `count` times. The state needs its dtypes.

    Whatever else a step returns is stacked, and follows the last state in the result.
    """
    iteration, going = new_value(INT64, []), new_value(BOOL, [])
    before = [new_value(value.dtype) for value in state]
    with recording() as nodes:
        stepped = step(iteration, *before)
        after = [op.Identity(value) for value in (going, *stepped)]
    for new, old in zip(after, (going, *before, *stepped[len(state) :]), strict=True):
        new.dtype = old.dtype
    body = ir.Graph([iteration, going, *before], after, nodes=nodes, name="step")
    results = [new_value(value.dtype) for value in after[1:]]
    inputs = [count, cast(True, BOOL), *state]
    add_node(ir.node("Loop", inputs, {"body": body}, outputs=results))
    return results
