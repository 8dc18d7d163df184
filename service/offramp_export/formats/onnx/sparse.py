"""Sparse constants, such as a graph's adjacency matrix. onnxruntime computes on dense tensors only.

Each becomes two dense ones, its indices and its values. A product gathers and sums rows by them.
For any other operator, the graph builds the dense tensor.
"""

from __future__ import annotations

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor, nn

from offramp_export.formats.onnx.internals import new_value, recording
from offramp_export.formats.onnx.translations.nodes import (
    INT64,
    Value,
    along,
    cast,
    like,
    op,
)
from offramp_export.model.tensors import named_tensors


def make_exportable(model: nn.Module) -> None:
    """torch.export takes a sparse tensor only in the COO layout, and not as a plain attribute."""
    for name, tensor in named_tensors(model).items():
        if tensor.layout != torch.strided:
            path, _, attribute = name.rpartition(".")
            owner = model.get_submodule(path)
            delattr(owner, attribute)
            owner.register_buffer(attribute, tensor.detach().to_sparse())


def parts_of(sparse: Tensor) -> dict[str, Tensor]:
    entries = sparse.detach().to_sparse().coalesce()
    return {"indices": entries.indices(), "values": entries.values()}


def split(graph: ir.Graph, sparse: ir.Value, tensor: Tensor) -> dict[str, ir.Value]:
    """Replace an initializer by those of its parts, and give these by name."""
    parts = {}
    for name, part in parts_of(tensor).items():
        value = parts[name] = new_value(from_torch_dtype(part.dtype), part.shape)
        value.name, value.const_value = f"{sparse.name}.{name}", ir.tensor(part.contiguous())
        graph.register_initializer(value)
    for node, slot in list(sparse.uses()):
        other = node.inputs[-1]
        is_product = (node.op_type, slot, tensor.dim()) == ("MatMul", 0, 2) and other is not sparse
        with recording() as nodes:
            if is_product and other and other.shape and len(other.shape) == 2:
                product = _product(parts["indices"], parts["values"], tensor.shape[0], other)
                product.type, product.shape = node.outputs[0].type, node.outputs[0].shape
                node.outputs[0].replace_all_uses_with(product, replace_graph_outputs=True)
            else:
                node.replace_input_with(
                    slot, _dense(parts["indices"], parts["values"], tensor.shape)
                )
        node.prepend(nodes)
        if node.graph and not any(
            value.uses() or value.is_graph_output() for value in node.outputs
        ):
            node.graph.remove(node, safe=True)
    del graph.initializers[str(sparse.name)]
    return parts


def _product(indices: Value, values: Value, rows: int, dense: Value) -> Value:
    terms = op.Gather(dense, op.Gather(indices, 1)) * along(values, 1)
    zeros = op.Expand(like(0, values), [rows, cast(op.Gather(op.Shape(dense), 1), INT64)])
    targets = op.Expand(along(op.Gather(indices, 0), 1), op.Shape(terms))
    return op.ScatterElements(zeros, targets, terms, reduction="add")


def _dense(indices: Value, values: Value, shape: torch.Size) -> Value:
    return op.ScatterND(op.Expand(like(0, values), list(shape)), op.Transpose(indices), values)
