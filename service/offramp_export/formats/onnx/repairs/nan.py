"""For a model that is meant to get NaN, which onnxruntime's extremes skip."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes


def _floats(node: ir.Node) -> ir.Value | None:
    x = node.inputs[0]
    return x if x is not None and x.dtype is not None and x.dtype.is_floating_point() else None


def _extreme(nodes: Nodes, node: ir.Node) -> Any:
    if (x := _floats(node)) is None or any(each.uses() for each in node.outputs[1:]):
        return None
    marks = nodes.cast(nodes.add("IsNaN", x), x.dtype)
    marked = nodes.again(node, marks, operator=node.op_type.replace("Min", "Max"))[0]
    has_nan = nodes.add("Greater", marked, nodes.constant(0, x.dtype))
    result, *others = nodes.again(node)
    return [nodes.add("Where", has_nan, nodes.constant(math.nan, x.dtype), result), *others]


def _place_of_extreme(nodes: Nodes, node: ir.Node) -> Any:
    if (x := _floats(node)) is None:
        return None
    winner = nodes.constant(math.inf if node.op_type == "ArgMax" else -math.inf, x.dtype)
    return nodes.again(node, nodes.add("Where", nodes.add("IsNaN", x), winner, x))


REPAIRS: dict[str, Any] = {
    **dict.fromkeys(["ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"], _extreme),
    **dict.fromkeys(["ArgMax", "ArgMin"], _place_of_extreme),
}
