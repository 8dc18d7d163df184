"""Nodes that are right by ONNX's definition, and wrong as onnxruntime computes them.

These faults show only at sizes and values that no probe can afford to reach. They are mended in the
converted graph, and so for every route.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from offramp_export.formats.onnx.building import Nodes
from offramp_export.formats.onnx.repairs import kernels, nan, sums, values

Repair = Callable[[Nodes, ir.Node], Sequence[ir.Value] | None]
"""Builds what takes a node's place and gives its outputs, or None if the node is right."""


infer_types = ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)


def repair(model: ir.Model, *, gets_nan: bool) -> None:
    """`gets_nan` is whether any input may hold NaN. Passing that on costs time."""
    infer_types(model)
    # Before the others, which add nodes of no known dtype.
    _apply(model, kernels.repairs(model.opset_imports[""]))
    _apply(model, values.REPAIRS | sums.REPAIRS | (nan.REPAIRS if gets_nan else {}))


def _apply(model: ir.Model, repairs: Mapping[str, Repair]) -> None:
    for node in list(model.graph.all_nodes()):
        if not node.domain and (mend := repairs.get(node.op_type)):
            nodes = Nodes()
            if results := mend(nodes, node):
                nodes.replace(node, results)
                continue
            for unused in nodes:
                unused.resize_inputs(0)
