"""The routes to ONNX. Each gives a graph whose inputs are the model's and then its weights.

A weight is an input named as in the model, so that no optimizer folds its value into the graph.
"""

from __future__ import annotations

import io
import logging
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch

from offramp_service.pipeline.capture.scripted import around_trace, compiled
from offramp_service.pipeline.flat import PREFIX
from offramp_service.pipeline.internals import (
    linear_in_nodes,
    symbolic_sizes,
    translations_listed_once,
)
from offramp_service.pipeline.onnx.translations import TRANSLATIONS
from offramp_service.pipeline.prepare import named_tensors
from offramp_service.pipeline.signature import Tensors
from offramp_service.pipeline.subject import Subject

# It warns on every export that torchvision is not installed.
logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)


def _dynamo(subject: Subject) -> ir.Model:
    exported = subject.exported().program
    with torch.compiler.set_stance("default"), symbolic_sizes(), translations_listed_once():
        program = torch.onnx.export(
            exported,
            opset_version=subject.options.opset,
            custom_translation_table=TRANSLATIONS,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    subject.survey(again=True)
    graph = program.model.graph
    tensors = named_tensors(subject.flat.model)
    for name, value in list(graph.initializers.items()):
        tensor, held = (
            tensors.get(name.removeprefix(PREFIX)),
            getattr(value.const_value, "raw", None),
        )
        if tensor is not None and held is not None and held.data_ptr() == tensor.data_ptr():
            del graph.initializers[name]
            value.const_value = None
            value.name = name.removeprefix(PREFIX)
            value.metadata_props["weight"] = value.name
            graph.inputs.append(value)
    with linear_in_nodes():
        onnxscript.optimizer.optimize_ir(program.model)
    return program.model


def _trace(subject: Subject) -> ir.Model:
    with subject.tracing() as inputs:
        return _legacy(subject, subject.flat, inputs, PREFIX)


def _torchscript(subject: Subject) -> ir.Model:
    """For a model with a TorchScript child, which the exporter's own tracer cannot enter."""
    module = around_trace(subject.trace(), subject.signature, guarded=False)
    return _legacy(subject, module, subject.tracing_inputs(), PREFIX * 2)


def _script(subject: Subject) -> ir.Model:
    module = compiled(
        subject.flat, subject.signature, subject.reference.output_paths, guarded=False
    )
    return _legacy(subject, module, subject.tracing_inputs(), PREFIX)


def _legacy(subject: Subject, module: Any, inputs: Tensors, prefix: str) -> ir.Model:
    ports = {f"input/{index}": port for index, port in enumerate(subject.signature.inputs)}
    file = io.BytesIO()
    torch.onnx.export(
        module,
        inputs,
        file,  # type: ignore[arg-type]
        dynamo=False,
        verbose=False,
        opset_version=subject.options.opset,
        export_params=False,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,
        input_names=list(ports),
        dynamic_axes={
            name: {dim: size for dim, size in enumerate(port.shape) if isinstance(size, str)}
            for name, port in ports.items()
        },
    )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    given = {str(value.name): value for value in model.graph.inputs}
    model.graph.inputs.clear()
    for name in ports:  # This exporter drops an input that the model ignores.
        model.graph.inputs.append(given.pop(name) if name in given else ir.Value(name=name))
    for name, value in given.items():
        value.name = value.metadata_props["weight"] = name.removeprefix(prefix)
        model.graph.inputs.append(value)
    return model


ROUTES: dict[str, Callable[[Subject], ir.Model]] = {
    "dynamo": _dynamo,
    "trace": _trace,
    "torchscript": _torchscript,
    "script": _script,
}
