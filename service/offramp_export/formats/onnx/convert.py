"""The routes to ONNX. Each gives a graph whose inputs are the model's and then its weights.

A weight is an input named as in the model, so that no optimizer folds its value into the graph.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor
from torch.export import ExportedProgram

from offramp_export.formats.onnx import marked, sparse
from offramp_export.formats.onnx.internals import (
    decomposing,
    exact_constants,
    legacy_graph_unprinted,
    signatures_read_once,
    translation_table,
)
from offramp_export.formats.onnx.legacy import legacy_translations
from offramp_export.formats.onnx.translations import DECOMPOSITIONS, ON_COMPLEX, TRANSLATIONS
from offramp_export.internals import symbolic_sizes
from offramp_export.internals.speed import linear_in_nodes, translations_listed_once
from offramp_export.model.flat import PREFIX
from offramp_export.model.signature import Tensors
from offramp_export.model.tensors import named_tensors
from offramp_export.reference.observe import address, tensors_in
from offramp_export.refusal import NotApplicable
from offramp_export.trace.conversion import Conversion
from offramp_export.trace.exported import Exported
from offramp_export.trace.scripted import around_trace, compiled


def _dynamo(conversion: Conversion) -> ir.Model:
    sparse.make_exportable(conversion.flat.model)
    return _from_program(conversion, conversion.exported())


def _guarded(conversion: Conversion) -> ir.Model:
    return _from_program(conversion, conversion.guarded())


def _from_program(conversion: Conversion, exported: Exported) -> ir.Model:
    if "onnx" not in exported.derived:
        model = translated(exported.program, conversion.options.opset)
        exported.derived["onnx"] = without_weights(model, named_tensors(conversion.flat.model))
    conversion.probe_assumptions(exported)
    conversion.probe_boundaries()
    return exported.derived["onnx"].clone()  # type: ignore[no-any-return]


def translated(exported: ExportedProgram, opset: int | None) -> ir.Model:
    with (
        torch.compiler.set_stance("default"),
        symbolic_sizes(),
        translations_listed_once(),
        signatures_read_once(),
        decomposing(DECOMPOSITIONS, ON_COMPLEX if _has_complex(exported) else {}),
    ):
        program = torch.onnx.export(
            exported,
            opset_version=opset,
            custom_translation_table=translation_table(TRANSLATIONS),
            optimize=False,
            verbose=False,
        )
    assert program is not None
    marked.resolve(program.model)
    return program.model


def _has_complex(exported: ExportedProgram) -> bool:
    modules = (each for each in exported.graph_module.modules() if hasattr(each, "graph"))
    values = [node.meta.get("val") for module in modules for node in module.graph.nodes]
    return any(tensor.is_complex() for tensor in tensors_in(values))


def without_weights(model: ir.Model, tensors: Mapping[str, Tensor]) -> ir.Model:
    """Make inputs of the weights, and then optimize."""
    _weights_to_inputs(model.graph, tensors)
    with linear_in_nodes(), exact_constants():
        onnxscript.optimizer.optimize_ir(model)
    return model


def _weights_to_inputs(graph: ir.Graph, tensors: Mapping[str, Tensor]) -> None:
    for name, value in list(graph.initializers.items()):
        source, held = name.removeprefix(PREFIX), getattr(value.const_value, "raw", None)
        if not isinstance(held, Tensor):
            continue
        is_weight = source in tensors and address(held) == address(tensors[source])
        parts = {"": value} if held.layout == torch.strided else sparse.split(graph, value, held)
        for part, dense in parts.items() if is_weight else ():
            del graph.initializers[str(dense.name)]
            dense.const_value = None
            dense.name = str(dense.name).removeprefix(PREFIX)
            dense.metadata_props.update(weight=source, part=part)
            graph.inputs.append(dense)


def _trace(conversion: Conversion) -> ir.Model:
    with conversion.tracing() as inputs:
        return _legacy(conversion, conversion.flat, inputs, PREFIX)


def _torchscript(conversion: Conversion) -> ir.Model:
    """For a model with a TorchScript child, which the exporter's own tracer cannot enter."""
    if not any(isinstance(each, torch.jit.ScriptModule) for each in conversion.flat.modules()):
        raise NotApplicable
    module = around_trace(conversion.trace(), conversion.signature, guarded=False)
    return _legacy(conversion, module, conversion.tracing_inputs(), PREFIX * 2)


def _script(conversion: Conversion) -> ir.Model:
    module = compiled(
        conversion.flat, conversion.signature, conversion.reference.output_paths, guarded=False
    )
    return _legacy(conversion, module, conversion.tracing_inputs(), PREFIX)


@legacy_translations()
@legacy_graph_unprinted()
def _legacy(conversion: Conversion, module: Any, inputs: Tensors, prefix: str) -> ir.Model:
    specs = {f"input/{index}": spec for index, spec in enumerate(conversion.signature.inputs)}
    file = io.BytesIO()
    torch.onnx.export(
        module,
        inputs,
        file,  # type: ignore[arg-type]
        dynamo=False,
        verbose=False,
        opset_version=conversion.options.opset,
        export_params=False,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,
        input_names=list(specs),
        dynamic_axes={
            name: {dim: size for dim, size in enumerate(spec.shape) if isinstance(size, str)}
            for name, spec in specs.items()
        },
    )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    given = {str(value.name): value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name in specs:  # This exporter drops an input that the model ignores.
        model.graph.inputs.append(given.pop(name) if name in given else ir.Value(name=name))
    for name, value in given.items():
        value.name = value.metadata_props["weight"] = name.removeprefix(prefix)
        model.graph.inputs.append(value)
    return model


ROUTES: dict[str, Callable[[Conversion], ir.Model]] = {
    "dynamo": _dynamo,
    "trace": _trace,
    "torchscript": _torchscript,
    "script": _script,
    "guarded": _guarded,
}
