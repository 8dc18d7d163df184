"""Operators whose stock translation to ONNX is wrong for some inputs."""

# The exporter reads each function's annotations at run time, so they must not be strings.

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_scatter_reduce
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TInt, TReal, TTensor

op: Any = opset18


def _attention(
    query: TFloat,
    key: TFloat,
    value: TFloat,
    attn_mask: TTensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> TFloat:
    """PyTorch gives zeros for a query that may attend to nothing, as under left padding."""
    return _masked_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)  # type: ignore[no-any-return]


def _masked_attention(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    attend: Any = aten_scaled_dot_product_attention
    if mask is None:
        return attend(query, key, value, None, *options)
    dtype = query.dtype
    zero, lowest, blocked = (
        op.Constant(value=ir.tensor(number, dtype=dtype)) for number in (0, dtype.min, -torch.inf)
    )
    bias = op.Where(mask, zero, blocked) if mask.dtype == ir.DataType.BOOL else mask
    has_keys = op.Cast(op.Greater(op.ReduceMax(bias, [-1]), blocked), to=dtype)
    finite_bias = op.Max(bias, lowest)
    finite_bias.dtype = dtype
    return op.Mul(attend(query, key, value, finite_bias, *options), has_keys)


def _adaptive_average(self: TFloat, output_size: Sequence[int]) -> TFloat:
    """The stock translation fixes the windows at the example's size."""
    return _pooled(self, output_size)  # type: ignore[no-any-return]


def _pooled(tensor: Any, counts: Sequence[Any]) -> Any:
    rank, dtype = len(tensor.shape), tensor.dtype
    sizes = tensor.shape[rank - len(counts) :]
    pairs = list(zip(sizes, counts, strict=True))
    if rank == len(counts) + 2 and all(type(s) is type(n) is int and s % n == 0 for s, n in pairs):
        window = [size // count for size, count in pairs]
        return op.AveragePool(tensor, kernel_shape=window, strides=window)
    for axis, count in enumerate(counts, rank - len(counts)):
        order = list(range(rank))
        order[axis], order[-1] = order[-1], order[axis]
        weights = _window_weights(op.Gather(op.Shape(tensor), axis), count, dtype)
        tensor = op.Transpose(op.MatMul(op.Transpose(tensor, perm=order), weights), perm=order)
    return tensor


def _window_weights(size: Any, count: Any, dtype: ir.DataType) -> Any:
    """A matrix whose column j averages from floor(j * size / count) to ceil((j + 1) * ...)."""
    count = op.Constant(value_int=count) if isinstance(count, int) else count
    low = op.Mul(op.Range(0, count, 1), size)
    start, end = op.Div(low, count), op.Div(op.Sub(op.Add(op.Add(low, size), count), 1), count)
    position = op.Unsqueeze(op.Range(0, size, 1), [1])
    inside = op.And(op.GreaterOrEqual(position, start), op.Less(position, end))
    return op.Div(op.Cast(inside, to=dtype), op.Cast(op.Sub(end, start), to=dtype))


def _scatter_reduce(
    self: TReal, dim: int, index: TInt, src: TReal, reduce: str, include_self: bool = True
) -> TReal:
    """The stock translation of a mean keeps one of the values that share an index."""
    return _scattered(self, dim, index, src, reduce, include_self)  # type: ignore[no-any-return]


def _scattered(base: Any, dim: int, index: Any, values: Any, reduce: str, with_base: bool) -> Any:
    scatter: Any = aten_scatter_reduce
    if reduce != "mean":
        return scatter(base, dim, index, values, reduce, with_base)
    one = op.CastLike(1, base)
    counts = op.ScatterElements(
        op.Expand(op.CastLike(int(with_base), base), op.Shape(base)),
        index,
        op.Expand(one, op.Shape(index)),
        axis=dim,
        reduction="add",
    )
    return op.Div(scatter(base, dim, index, values, "sum", with_base), op.Max(counts, one))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.scatter_reduce.two: _scatter_reduce,
    torch.ops.aten._adaptive_avg_pool2d.default: _adaptive_average,
    torch.ops.aten._adaptive_avg_pool3d.default: _adaptive_average,
}
