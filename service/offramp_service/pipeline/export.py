"""From a live model to validated files."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.options import Options
from offramp_service.pipeline.formats import FORMATS
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.flat import FlatModel
from offramp_service.pipeline.model.prepare import (
    has_bfloat16,
    inference,
    named_tensors,
    prepare,
    upcast,
    widened,
)
from offramp_service.pipeline.model.signature import BoundCall, declare, parameters_of
from offramp_service.pipeline.refusal import Refusal, summary
from offramp_service.pipeline.reuse.key import Coverage
from offramp_service.pipeline.tracing.conversion import Conversion
from offramp_service.pipeline.validation.eager import build_reference
from offramp_service.pipeline.validation.reference import Reference

VERSIONS = {
    "python": platform.python_version(),
    **{name: version(name) for name in ("offramp", "torch", "onnx", "onnxscript", "onnxruntime")},
}


def export_model(
    model: nn.Module,
    inputs: Inputs,
    options: Options,
    journal: Journal,
    trainer_versions: Mapping[str, str],
) -> None:
    """Leave each format's files in the workspace, or raise a refusal. The model is changed."""
    with inference(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters warn of much, and validation decides.
        flat = _flatten(model, inputs, options, journal)
        signature = declare(flat.call, options.dynamic_axes)
        journal.details["inputs"] = [spec.describe() for spec in signature.inputs]

        journal.enter("validate")
        coverage = Coverage()
        reference = build_reference(flat, signature, inputs, options, coverage, journal)

        journal.enter("convert")
        key = _graph_key(coverage, reference, (options, sorted(trainer_versions.items())), journal)
        try:
            _deliver(Conversion(reference, options, key, journal), options.formats)
        finally:
            _describe(reference, journal)


def _flatten(model: nn.Module, inputs: Inputs, options: Options, journal: Journal) -> FlatModel:
    had_bfloat16 = has_bfloat16(named_tensors(model).values())
    model = prepare(model, merge_lora=options.merge_lora)
    call = BoundCall.bind(parameters_of(model, options.method), inputs.args, inputs.kwargs)
    widen = had_bfloat16 or has_bfloat16(call.tensors().values())
    journal.details.update(method=options.method, upcast={"bfloat16": "float32"} if widen else {})
    if widen:
        upcast(model)
        call = replace(call, arguments=map_tensors(call.arguments, widened))
        journal.log("bfloat16 was upcast: the artifacts take, compute in and return float32.")
    journal.details["constants"] = {
        name: repr(value)[:80] for name, value in call.constants().items()
    }
    return FlatModel(model, options.method, call, len(inputs.args), widen)


def _graph_key(
    coverage: Coverage, reference: Reference, request: Any, journal: Journal
) -> str | None:
    interface = (reference.signature, reference.example.sizes, reference.output_paths)
    flat = reference.flat
    try:
        return coverage.key(flat.model, flat.call.constants(), repr((interface, request, VERSIONS)))
    except Exception as error:  # It walks the user's objects, which can do anything when read.
        journal.log(f"Graphs cannot be reused for this model: its key raised {summary(error)}.")
        return None


def _deliver(conversion: Conversion, listed: Sequence[str] | None) -> None:
    required = {"onnx"} if listed is None else set(listed)
    wanted = required | ({"torchscript"} if listed is None else set())
    needed = wanted | {kind.needs for kind in FORMATS if kind.name in wanted}
    formats = [kind(conversion) for kind in FORMATS if kind.name in needed]
    for format in formats:
        try:
            format.deliver()
        except Refusal as refusal:
            if listed is not None or format.name in required:
                raise
            conversion.journal.warn(f"{format.file} was left out. {refusal.message}")
    for format in formats:
        if format.name in wanted:
            conversion.journal.artifacts += [path.name for path in format.files()]
        else:
            format.discard()
            del conversion.journal.details["formats"][format.name]


def _describe(reference: Reference, journal: Journal) -> None:
    unchecked = reference.unchecked_axes()
    for name in unchecked:
        axis, size = reference.signature.axes[name], reference.example.sizes[name]
        outcome = (
            "take that size only" if axis.min == axis.max == size else "may be wrong at others"
        )
        journal.warn(
            f"The axis {name!r} is unchecked: PyTorch accepted no size but {size}, and the "
            f"artifacts {outcome}. Give another size in check_inputs, or leave the axis fixed."
        )
    journal.details.update(
        outputs=[spec.describe() for spec in reference.outputs()],
        axes={name: {"min": a.min, "max": a.max} for name, a in reference.signature.axes.items()},
        unchecked_axes=unchecked,
        probes=[probe.name for probe in reference.probes],
    )
