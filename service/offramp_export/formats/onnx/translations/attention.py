"""Attention."""

from __future__ import annotations

import math
from typing import Any

from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from offramp_export.formats.onnx.translations.nodes import BOOL, Value, like, op
from offramp_export.formats.onnx.translations.registry import translates


@translates("aten::scaled_dot_product_attention")
def _attention(
    query: Value, key: Value, value: Value, attn_mask: Value = None, *args: Any, **options: Any
) -> Value:
    """PyTorch gives zeros for a query that may attend to nothing, as under left padding."""
    attend: Any = aten_scaled_dot_product_attention
    if attn_mask is None:
        return attend(query, key, value, None, *args, **options)
    zero, lowest, blocked = (like(number, query) for number in (0, query.dtype.min, -math.inf))
    bias = op.Where(attn_mask, zero, blocked) if attn_mask.dtype == BOOL else attn_mask
    has_keys = like(op.ReduceMax(bias, [-1]) > blocked, query)
    finite_bias = op.Max(bias, lowest)
    finite_bias.dtype = query.dtype
    return op.Mul(attend(query, key, value, finite_bias, *args, **options), has_keys)
