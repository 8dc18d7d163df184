"""Gives a converted graph its repairs, the names and shapes of its ports, and its guards."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from onnx_ir.tensor_adapters import from_torch_dtype

from offramp_export.formats.onnx.graph import Graph, Weight
from offramp_export.formats.onnx.guards import Rejects, guard_axes, guard_values
from offramp_export.formats.onnx.marked import take_forbidden
from offramp_export.formats.onnx.repairs import infer_types, repair
from offramp_export.model.signature import Signature, TensorSpec
from offramp_export.refusal import Refusal


def finish(
    model: ir.Model,
    signature: Signature,
    outputs: Sequence[TensorSpec],
    opset: int | None,
    rejects: Rejects | None = None,
) -> Graph:
    """With `rejects`, the file passes NaN on from each input in which it does not reject that."""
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
    floats = {spec.name for spec in signature.inputs if spec.dtype.is_floating_point}
    repair(model, gets_nan=rejects is not None and bool(floats - {*rejects.nan}))
    branches = take_forbidden(graph)
    _name_outputs(graph, outputs)
    guard_axes(graph, inputs, signature)
    guard_values(graph, inputs, rejects or Rejects(), branches)
    taken = {spec.name for spec in (*signature.inputs, *outputs)}
    for value in weights:
        value.name = f"{value.name}.value" if value.name in taken else value.name
    NameFixPass()(model)
    # That pass lets a loop's body use a name that the outer graph takes later, which is invalid.
    for number, body in enumerate(graph.subgraphs()):
        for value in (*body.inputs, *(value for node in body for value in node.outputs)):
            value.name = value.name and f"body{number}/{value.name}"
    infer_types(model)  # The conversion to float16 casts only values whose type is listed.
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
        value.name, value.dtype = spec.name, value.dtype or from_torch_dtype(spec.dtype)
        value.shape = ir.Shape(
            [
                seen if isinstance(seen, str) or isinstance(known, int) else known
                for seen, known in zip(spec.shape, inferred, strict=True)
            ]
        )
