"""Infinities, and the tails of saturating functions."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes


def _clip(nodes: Nodes, node: ir.Node) -> Any:
    """A bound that is left out counts as the largest finite number."""
    x, low, high = [*node.inputs, None, None][:3]
    if x is None or x.dtype is None or not x.dtype.is_floating_point() or (low and high):
        return None
    low = low or nodes.constant(-math.inf, x.dtype)
    return nodes.again(node, x, low, high or nodes.constant(math.inf, x.dtype))


def _sigmoid(nodes: Nodes, node: ir.Node) -> Any:
    """It is exact only to 1e-7, and so has no right digit below -16, where a logarithm needs all.

    A gate only multiplies, and keeps the kernel, which runtimes fuse with their neighbours.
    """
    (x,), (y,) = node.inputs, node.outputs
    is_gate = not y.is_graph_output() and all(user.op_type == "Mul" for user in y.consumers())
    if x is None or x.dtype != ir.DataType.FLOAT or is_gate:
        return None
    power = nodes.add("Exp", nodes.add("Neg", x))
    return [nodes.add("Reciprocal", nodes.add("Add", power, nodes.constant(1, x.dtype)))]


REPAIRS: dict[str, Any] = {"Clip": _clip, "Sigmoid": _sigmoid}
