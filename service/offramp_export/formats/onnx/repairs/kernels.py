"""Booleans and narrow integers for which onnxruntime has no kernel go through wider ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from offramp_export.formats.onnx.building import Nodes

_INT32, _INT64, _DOUBLE = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.DOUBLE
_WIDER: dict[ir.DataType | None, tuple[ir.DataType, ...]] = {
    **{ir.DataType[name]: (_INT32, _INT64, _DOUBLE) for name in ("BOOL", "INT8", "UINT8", "INT16")},
    _INT32: (_INT64, _DOUBLE),
}


@cache
def repairs(opset: int) -> dict[str, Any]:
    types: dict[str, set[str]] = defaultdict(set)
    for kernel in get_all_opkernel_def():
        first, last = kernel.version_range
        if (kernel.provider, kernel.domain) == (
            "CPUExecutionProvider",
            "",
        ) and first <= opset <= last:
            types[kernel.op_name].update(kernel.type_constraints.get("T", ()))
    return {name: partial(_widened, opset, known) for name, known in types.items() if known}


def _widened(opset: int, known: Collection[str], nodes: Nodes, node: ir.Node) -> Any:
    def has_kernel(dtype: ir.DataType) -> bool:
        return f"tensor({dtype.name.lower()})" in known

    if all(has_kernel(v.dtype) for v in node.inputs if v and v.dtype and v.dtype in _WIDER):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    operands = [value for at, value in enumerate(node.inputs) if value and _is_t(schema.inputs, at)]
    dtype = next((value.dtype for value in operands if value.dtype), None)
    wide = next(filter(has_kernel, _WIDER.get(dtype, ())), None)
    if dtype is None or wide is None or has_kernel(dtype):
        return None
    inputs = [
        nodes.cast(value, wide) if value and _is_t(schema.inputs, at) else value
        for at, value in enumerate(node.inputs)
    ]
    return [
        nodes.cast(value, dtype) if _is_t(schema.outputs, at) else value
        for at, value in enumerate(nodes.again(node, *inputs))
    ]


def _is_t(parameters: Any, position: int) -> bool:
    """Whether a parameter has the operator's main type. The last may stand for many."""
    return bool(parameters[min(position, len(parameters) - 1)].type_str == "T")
