"""Keeps one copy of a table that is also a product's weight, as a language model's embedding is.

The tools that reduce a graph want that weight transposed, and so they part it from the table.
Afterwards the lookups read from whatever the tools have made of the weight.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import (
    DeduplicateHashedInitializersPass,
    NameFixPass,
    RemoveUnusedNodesPass,
)

from offramp_export.formats.onnx.building import Nodes

_FLOAT = ir.DataType.FLOAT
_MIDDLE = 128  # Of the unsigned bytes in which MatMulNBits holds symmetric weights.


class Tie(NamedTuple):
    lookup: str
    """The name of a `Gather` node."""
    weight: str
    """The name of the initializer that holds its table, transposed."""


def part(graph: ir.Graph) -> bool:
    """Give each `Gemm` that reads a table its own transposed copy. Returns whether any did."""
    products = [node for node in graph if node.op_type == "Gemm"]
    count = len(graph.initializers)
    for node in (each for each in products if each.attributes.get_int("transB")):
        table = node.inputs[1]
        if table and table.const_value and "Gather" in {each.op_type for each in table.consumers()}:
            copy = ir.tensor(table.const_value.numpy().T.copy())
            weight = ir.val(f"{node.name}.weight", copy.dtype, copy.shape.numpy(), const_value=copy)
            graph.register_initializer(weight)
            node.replace_input_with(1, weight)
            del node.attributes["transB"]
    return len(graph.initializers) > count


def find(graph: ir.Graph) -> Iterator[Tie]:
    """In a graph whose constants have been folded."""
    weights = [node.inputs[1] for node in graph if node.op_type in ("MatMul", "Gemm")]
    for node in graph:
        if node.op_type == "Gather" and not node.attributes.get_int("axis"):
            twins = (each for each in weights if _is_transposed(node.inputs[0], each))
            if twin := next(twins, None):
                yield Tie(str(node.name), str(twin.name))


def restore(proto: onnx.ModelProto, ties: list[Tie]) -> onnx.ModelProto:
    """The reduced model with each weight once. The tools also copy one that several layers use."""
    model = ir.from_proto(proto)
    for tie in ties:
        nodes, lookup = Nodes(), model.graph.node(tie.lookup)
        rows = _rows(nodes, model.graph, tie.weight, lookup.inputs[1])
        table = lookup.inputs[0]
        if rows and table and table.const_value:
            width = nodes.constant(table.const_value.shape.numpy()[1:])
            shape = nodes.add("Concat", nodes.add("Shape", lookup.inputs[1]), width, axis=0)
            rows = nodes.cast(nodes.add("Reshape", rows, shape), table.const_value.dtype)
            nodes.replace(lookup, [rows])
    for step in (RemoveUnusedNodesPass(), DeduplicateHashedInitializersPass(), NameFixPass()):
        step(model)
    return ir.to_proto(model)


def _rows(nodes: Nodes, graph: ir.Graph, name: str, indices: ir.Value | None) -> ir.Value | None:
    """The table's rows at the flattened indices, from the forms that onnxruntime's tools make."""
    held, flat = graph.initializers, nodes.add("Reshape", indices, nodes.constant([-1]))

    def gathered(value: ir.Value, axis: int = 0) -> ir.Value:
        return nodes.cast(nodes.add("Gather", value, flat, axis=axis), _FLOAT)

    if (blocks := held.get(f"{name}_Q8")) and blocks.shape:
        count, per_row, _ = blocks.shape.numpy()
        product = blocks.consumers()[0]
        scales = nodes.add("Reshape", product.inputs[2], nodes.constant([count, per_row, 1]))
        centred = nodes.add("Sub", gathered(blocks), nodes.constant(_MIDDLE, _FLOAT))
        padded = nodes.add("Flatten", nodes.add("Mul", centred, gathered(scales)))
        bounds = [0], [product.attributes.get_int("K")], [1]
        return nodes.add("Slice", padded, *map(nodes.constant, bounds))
    if integers := held.get(f"{name}_quantized"):
        centred = nodes.add("Sub", gathered(integers, 1), gathered(held[f"{name}_zero_point"]))
        return nodes.add("Transpose", nodes.add("Mul", centred, gathered(held[f"{name}_scale"])))
    return nodes.add("Transpose", gathered(held[name], 1)) if name in held else None


def _is_transposed(first: ir.Value | None, second: ir.Value | None) -> bool:
    table, weight = (each.const_value if each else None for each in (first, second))
    if table is None or weight is None or len(table.shape) != 2:
        return False
    is_alike = table.shape.numpy() == weight.shape.numpy()[::-1]
    return is_alike and numpy.array_equal(table.numpy().T, weight.numpy())
