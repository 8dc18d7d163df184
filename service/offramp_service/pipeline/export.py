"""From a rebuilt model to validated files."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version

from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import AUTO, Options
from offramp_service.pipeline.axes import search
from offramp_service.pipeline.axes.discovery import discover
from offramp_service.pipeline.axes.naming import Axes, named
from offramp_service.pipeline.formats import FORMATS
from offramp_service.pipeline.formats.base import Format
from offramp_service.pipeline.formats.onnx import cache
from offramp_service.pipeline.formats.torchscript import TorchScript
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.attention import replace_kernels
from offramp_service.pipeline.model.prepare import inference
from offramp_service.pipeline.model.signature import Signature, Tensors, check_example, declare
from offramp_service.pipeline.proof.batches import shortened
from offramp_service.pipeline.proof.preparation import Prepared, prepared
from offramp_service.pipeline.proof.rebuild import Evidence, for_these_weights
from offramp_service.pipeline.proof.surroundings import Lookups
from offramp_service.pipeline.refusal import Refusal
from offramp_service.pipeline.reuse.key import Coverage, FoundAxes, graph_key
from offramp_service.pipeline.tracing.conversion import Conversion
from offramp_service.pipeline.trainer import Trainer
from offramp_service.pipeline.validation.eager import (
    FirstCall,
    build_reference,
    first_call,
    tensors_like_example,
)
from offramp_service.pipeline.validation.reference import Reference
from offramp_service.workspace import to_json

VERSIONS = {
    "python": platform.python_version(),
    **{name: version(name) for name in ("offramp", "torch", "onnx", "onnxscript", "onnxruntime")},
}


def export_model(
    model: nn.Module, inputs: Inputs, options: Options, journal: Journal, trainer: Trainer
) -> None:
    """Leave each format's files in the workspace, or raise a refusal. The model is changed."""
    journal.details["versions"] = trainer.worker_versions() | VERSIONS
    with inference(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The exporters warn of much, and validation decides.
        kernels = replace_kernels(model)
        journal.details["replaced"] = {**trainer.replaced, **kernels}
        calls = for_these_weights(trainer.recorded, model)
        is_recorded = bool(calls) and not (inputs.args or inputs.kwargs)
        calls = shortened(calls, model, options, has_example=is_recorded)
        example = calls[0].call if is_recorded else (inputs.args, inputs.kwargs)
        ready = prepared(model, example, options, trainer, journal)
        check_example(ready.flat.call)
        journal.details["constants"] = {
            name: repr(value)[:80]
            for name, value in ready.flat.call.constants().items()
            if not (is_recorded and "." in name)  # What lies inside a batch is the user's data.
        }

        journal.enter("validate")
        coverage, lookups = Coverage(ready.flat.model), Lookups()
        first = first_call(ready.flat, [lookups.recording(), coverage.recording()], journal)
        evidence = Evidence(
            calls, inputs, options, trainer, lookups, coverage, journal, bool(kernels)
        )
        export = _Export(ready, first, evidence)
        if options.dynamic_axes == AUTO:
            export.with_found_axes()
        else:
            export.deliver(export.validated(declare(ready.flat.call, options.dynamic_axes)), None)


@dataclass(frozen=True)
class _Export:
    ready: Prepared
    first: FirstCall
    evidence: Evidence

    @property
    def journal(self) -> Journal:
        return self.evidence.journal

    def validated(self, signature: Signature) -> Reference:
        """Probe the model, and check the links between the trainer's and this one."""
        evidence = self.evidence
        self.journal.enter("validate")
        self.journal.details["inputs"] = [spec.describe() for spec in signature.inputs]
        reference = build_reference(
            self.first,
            signature,
            evidence.inputs,
            evidence.options,
            evidence.coverage,
            self.journal,
        )
        self.ready.check(reference)
        evidence.add_to(reference)
        return reference

    def deliver(self, reference: Reference, axes: FoundAxes | None) -> None:
        options, journal, trainer = self.evidence.options, self.journal, self.evidence.trainer
        journal.enter("convert")
        context = VERSIONS, sorted(trainer.versions.items()), trainer.patches
        key = graph_key(self.evidence.coverage, reference, options, context, axes, journal)
        conversion = Conversion(reference, options, key, journal)
        required = {"onnx"} if options.formats is None else set(options.formats)
        try:
            _deliver_all(conversion, required)
            if options.formats is None:
                _describe(reference, journal)
                journal.workspace.interim_report.write_bytes(to_json(journal.report()))
                _deliver_if_possible(TorchScript(conversion))
        finally:
            _describe(reference, journal)

    def with_found_axes(self) -> None:
        """A run keeps the axes of its earlier graphs for as long as they fit the model."""
        call, code = self.first.flat.call, self.evidence.coverage.code_digest()
        for earlier in cache.found_axes(self.journal.workspace.graphs):
            if earlier.code == code and earlier.fits(call):
                with suppress(search.Failed):
                    self._attempt(earlier.axes, earlier.warnings)
                    return
        others = self._other_inputs()
        axes = named(discover(self.first, others), call.tensors())
        signature = declare(call, axes)
        sizes = signature.sizes_of(self.first.inputs)
        seen = [signature.sizes_of(each) for each in others]
        varied = {name for name in sizes if any(each[name] != sizes[name] for each in seen)}
        search.convert(self._attempt, axes, sizes, varied)

    def _other_inputs(self) -> list[Tensors]:
        """The recorded calls and `check_inputs` that differ from the example only in sizes."""
        calls = [*(each.call for each in self.evidence.calls), *self.evidence.inputs.check_inputs]
        found = filter(None, (tensors_like_example(self.first.flat, *call) for call in calls))
        ranks = [tensor.dim() for tensor in self.first.inputs]
        return [tensors for tensors in found if [tensor.dim() for tensor in tensors] == ranks]

    def _attempt(self, axes: Axes, notes: Sequence[str]) -> None:
        journal, call = self.journal, self.first.flat.call
        journal.start_over()
        for note in notes:
            journal.warn(note)
        signature, reference = declare(call, axes), None
        found = FoundAxes.of(self.evidence.coverage.code_digest(), signature, axes, notes)
        try:
            reference = self.validated(signature)
            self.deliver(reference, found)
        except Refusal as refusal:
            if reference is None and refusal.code != "stateful":  # No choice of axes would help.
                raise
            journal.log(f"With the axes {', '.join(signature.axes) or 'fixed'}: {refusal.message}")
            raise search.Failed(refusal, reference.boundaries if reference else ()) from None


def _deliver_all(conversion: Conversion, wanted: set[str]) -> None:
    needed = wanted | {kind.needs for kind in FORMATS if kind.name in wanted}
    formats = [kind(conversion) for kind in FORMATS if kind.name in needed]
    for format in formats:
        format.deliver()
    for format in formats:
        if format.name in wanted:
            conversion.journal.artifacts += [path.name for path in format.files()]
        else:
            format.discard()
            del conversion.journal.details["formats"][format.name]


def _deliver_if_possible(format: Format) -> None:
    journal = format.conversion.journal
    try:
        format.deliver()
    except Refusal as refusal:
        journal.warn(f"{format.file} was left out. {refusal.message}")
    except MemoryError:
        format.discard()
        journal.warn(f"{format.file} was left out: the job ran out of memory while making it.")
    else:
        journal.artifacts += [path.name for path in format.files()]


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
