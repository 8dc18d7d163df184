"""Offramp's translations in the exporter built on TorchScript.

A translation builds its nodes as it does for `dynamo`, and they are then copied into that
exporter's graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from offramp_export.formats.onnx.internals import legacy_symbolics, new_value, recording
from offramp_export.formats.onnx.translations import LEGACY

_SUFFIXES = {
    ir.AttributeType.INT: "i",
    ir.AttributeType.INTS: "i",
    ir.AttributeType.FLOAT: "f",
    ir.AttributeType.STRING: "s",
    ir.AttributeType.TENSOR: "t",
}


@contextmanager
def legacy_translations() -> Iterator[None]:
    with legacy_symbolics(list(LEGACY), _symbolic):
        yield


def _symbolic(stock: Callable[..., Any] | None, graph: Any, first: Any, *others: Any) -> Any:
    node = graph.original_node
    theirs: dict[ir.Value, Any] = {}
    arguments = [
        # Once converted, a float has lost half its digits.
        given.toIValue() if isinstance(given.toIValue(), list | float) else convert(value, theirs)
        for given, value, convert in zip(
            node.inputs(), (first, *others), (_tensor, *[_other] * len(others)), strict=True
        )
    ]
    with recording() as nodes:
        result = LEGACY[node.kind().removesuffix("_")](*arguments)
    if result is NotImplemented:
        if stock is None:
            raise torch.onnx.errors.UnsupportedOperatorError(node.kind(), graph.opset, None)
        return stock(graph, first, *others)
    for built in nodes:
        _copy(built, graph, theirs)
    return [theirs[value] for value in result] if isinstance(result, tuple) else theirs[result]


def _tensor(value: Any, theirs: dict[ir.Value, Any]) -> ir.Value:
    """Its sizes are left out, since they may be the example's."""
    kind = value.type()
    dtype, rank = (kind.dtype(), kind.dim()) if isinstance(kind, torch.TensorType) else (None, None)
    ours: ir.Value = new_value(
        from_torch_dtype(dtype) if dtype else None, None if rank is None else [None] * rank
    )
    theirs[ours] = value
    return ours


def _other(value: Any, theirs: dict[ir.Value, Any]) -> Any:
    """An argument after the first, as a Python value where it is constant."""
    node = value.node()
    if node.mustBeNone():
        return None
    if node.kind() == "prim::ListConstruct":
        return [_other(item, theirs) for item in node.inputs()]
    if node.kind() in ("prim::Constant", "onnx::Constant"):
        constant = getattr(node, node.kindOf("value"))("value")
        return constant.tolist() if isinstance(constant, torch.Tensor) else constant
    return _tensor(value, theirs)


def _copy(node: ir.Node, graph: Any, theirs: dict[ir.Value, Any]) -> None:
    known = onnx.defs.get_schema(node.op_type, graph.opset).attributes
    attributes = {
        f"{name}_{_SUFFIXES[attribute.type]}": (
            torch.tensor(attribute.value.numpy())
            if attribute.type == ir.AttributeType.TENSOR
            else attribute.value
        )
        for name, attribute in node.attributes.items()
        if name in known  # The others are defaults that a later opset added.
    }
    inputs = [theirs[value] for value in node.inputs if value is not None]
    made = graph.op(node.op_type, *inputs, **attributes, outputs=len(node.outputs))
    theirs.update(zip(node.outputs, made if len(node.outputs) > 1 else [made], strict=True))
