"""Gives a converted graph its input and output names, shapes, and checks of the declared axes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from onnx_ir.tensor_adapters import from_torch_dtype

from offramp_export.formats.onnx.graph import Graph, Weight
from offramp_export.model.signature import Signature, TensorSpec
from offramp_export.refusal import Refusal


def finish(
    model: ir.Model, signature: Signature, outputs: Sequence[TensorSpec], opset: int | None
) -> Graph:
    graph = model.graph
    _check_expressible(model, opset, [*signature.inputs, *outputs])
    inputs, weights = graph.inputs[: len(signature.inputs)], graph.inputs[len(signature.inputs) :]
    sources = {
        value: (value.metadata_props["weight"], value.metadata_props.get("part", ""))
        for value in weights
    }
    _name_axes(graph, inputs, signature)
    for value, spec in zip(inputs, signature.inputs, strict=True):
        value.name, value.shape = spec.name, ir.Shape(spec.shape)
        value.dtype = from_torch_dtype(spec.dtype)
    _name_outputs(graph, outputs)
    _guard(graph, inputs, signature)
    taken = {spec.name for spec in (*signature.inputs, *outputs)}
    for value in weights:
        value.name = f"{value.name}.value" if value.name in taken else value.name
    NameFixPass()(model)
    # That pass lets a loop's body use a name that the outer graph takes later, which is invalid.
    for number, body in enumerate(graph.subgraphs()):
        for value in (*body.inputs, *(value for node in body for value in node.outputs)):
            value.name = value.name and f"body{number}/{value.name}"
    # Nodes carry stack traces, with the paths of the user's machine.
    ClearMetadataAndDocStringPass()(model)
    del graph.inputs[len(inputs) :]
    for value in (*inputs, *graph.outputs):
        value.metadata_props.clear()
    bound = {
        str(value.name): Weight(source, int(value.dtype or 0), _fixed_shape(value), part)
        for value, (source, part) in sources.items()
        if value.uses()
    }
    return Graph(ir.to_proto(model), bound)


def _fixed_shape(value: ir.Value) -> tuple[int, ...]:
    return () if value.shape is None else value.shape.numpy()


def _check_expressible(model: ir.Model, wanted: int | None, specs: Sequence[TensorSpec]) -> None:
    reached = model.opset_imports[""]
    if wanted not in (None, reached):
        raise Refusal(
            "conversion_failed",
            f"The graph needs opset {reached}, not {wanted}. Leave opset unset.",
        )
    for spec in specs:
        if spec.dtype.is_complex:
            raise Refusal(
                "conversion_failed",
                f"{spec.name!r} is complex, which onnxruntime can neither take nor return. Pass "
                "it as torch.view_as_real(...).",
            )


def _name_axes(graph: ir.Graph, inputs: Sequence[ir.Value], signature: Signature) -> None:
    """Replace the exporter's symbols by the user's names, so that onnxruntime sees them agree."""
    names = {
        str(symbol): size
        for value, spec in zip(inputs, signature.inputs, strict=True)
        for symbol, size in zip(value.shape or (), spec.shape, strict=False)
        if not isinstance(symbol, int)
    }
    for node in ir.traversal.RecursiveGraphIterator(graph):
        for value in node.outputs:
            if value.shape is not None:
                dims = [d if isinstance(d, int) else names.get(str(d), d) for d in value.shape]
                value.shape = ir.Shape(dims)


def _name_outputs(graph: ir.Graph, specs: Sequence[TensorSpec]) -> None:
    if len(graph.outputs) != len(specs):
        raise Refusal("mismatch", f"The graph has {len(graph.outputs)} of {len(specs)} outputs.")
    for index, spec in enumerate(specs):
        value = graph.outputs[index]
        if value.producer() is None or value in graph.outputs[:index]:
            node = ir.node("Identity", [value])
            graph.append(node)
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
            value = graph.outputs[index] = node.outputs[0]
        # A size that the probes found constant may still depend on values.
        inferred = (
            value.shape if value.shape and len(value.shape) == len(spec.shape) else spec.shape
        )
        value.name = spec.name
        value.shape = ir.Shape(
            [
                seen if isinstance(seen, str) or isinstance(known, int) else known
                for seen, known in zip(spec.shape, inferred, strict=True)
            ]
        )


class _Nodes(list[ir.Node]):
    def add(
        self, operator: str, *inputs: ir.Value, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        self.append(ir.node(operator, inputs, attributes, name=name))
        self[-1].outputs[0].name = f"guard/{len(self)}"
        return self[-1].outputs[0]

    def number(self, value: int) -> ir.Value:
        return self.add("Constant", value=ir.tensor([value], dtype=ir.DataType.INT64))


def _guard(graph: ir.Graph, inputs: Sequence[ir.Value], signature: Signature) -> None:
    """onnxruntime checks ranks and fixed sizes. These nodes check bounds and shared axes.

    ONNX has no assertion. A violation indexes past the end of a table, in a node whose name says
    what is wrong. The inputs pass through the result, so that no optimizer removes the check.
    """
    users = {value: value.uses() for value in inputs}
    nodes = _Nodes()
    zero = nodes.number(0)
    checked = zero
    for violated, message in _violations(nodes, inputs, signature):
        index = nodes.add("Cast", violated, to=ir.DataType.INT64)
        checked = nodes.add("Gather", checked, index, name=message)
    if checked is zero:
        return
    for value, spec in zip(inputs, signature.inputs, strict=True):
        if users[value] and any(isinstance(size, str) for size in spec.shape):
            shape = nodes.add("Add", nodes.add("Shape", value), checked)
            same = nodes.add("Reshape", value, shape)
            same.type, same.shape = value.type, value.shape
            for user, slot in users[value]:
                user.replace_input_with(slot, same)
    graph.insert_before(graph[0], nodes)


def _violations(
    nodes: _Nodes, inputs: Sequence[ir.Value], signature: Signature
) -> Iterator[tuple[ir.Value, str]]:
    for name, axis in signature.axes.items():
        places = signature.places(name)
        if len(places) == 1 and axis.min is None and axis.max is None:
            continue
        first, *others = (
            nodes.add("Gather", nodes.add("Shape", inputs[index]), nodes.number(dim))
            for index, dim in places
        )
        for other, (index, dim) in zip(others, places[1:], strict=True):
            message = f"axis {dim} of {signature.inputs[index].name} must have the size of {name}"
            yield nodes.add("Not", nodes.add("Equal", first, other)), message
        if axis.min is not None:
            yield (
                nodes.add("Less", first, nodes.number(axis.min)),
                f"{name} must be at least {axis.min}",
            )
        if axis.max is not None:
            yield (
                nodes.add("Greater", first, nodes.number(axis.max)),
                f"{name} must be at most {axis.max}",
            )
