"""From a rebuilt model to validated files."""

from __future__ import annotations

import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

from msgspec.structs import replace as replace_fields
from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.options import AUTO, GENERATE, Options
from offramp_export.cache import store as cache
from offramp_export.cache.key import Coverage, FoundAxes, graph_key
from offramp_export.formats import delivery, registry
from offramp_export.journal import Journal
from offramp_export.model import generator
from offramp_export.model.prepare import inference
from offramp_export.model.signature import Signature, Tensors, check_example, declare
from offramp_export.plan import search
from offramp_export.plan.discovery import discover
from offramp_export.plan.naming import Axes, named
from offramp_export.prepare import configs
from offramp_export.prepare.kernels import replace_kernels
from offramp_export.proof import hand_prepared
from offramp_export.proof.batches import shortened
from offramp_export.proof.preparation import Prepared, prepared
from offramp_export.proof.rebuild import Evidence, for_these_weights
from offramp_export.proof.surroundings import Lookups
from offramp_export.reference.eager import (
    FirstCall,
    build_reference,
    first_call,
    tensors_like_example,
)
from offramp_export.reference.reference import Reference
from offramp_export.refusal import Refusal
from offramp_export.trace.conversion import Conversion
from offramp_export.trainer import Trainer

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
        job = _Job(model, calls, inputs, _for_formats(options), trainer, bool(kernels), journal)
        if inputs.prepare is not None:
            job = job.prepared_by_hand(inputs.prepare)
        export = job.for_generation().begin()
        if export.evidence.options.dynamic_axes == AUTO:
            export.with_found_axes()
        else:
            export.deliver(export.validated(export.declared()), None)


def _for_formats(options: Options) -> Options:
    """A format with inputs of its own gains nothing from a search for the example's axes."""
    kinds = registry.wanted(options.formats or ["onnx"])
    has_no_use = options.dynamic_axes == AUTO and all(name.startswith(GENERATE) for name in kinds)
    return replace_fields(options, dynamic_axes={}) if has_no_use else options


@dataclass(frozen=True)
class _Job:
    model: nn.Module
    calls: Sequence[RecordedCall]
    inputs: Inputs
    options: Options
    trainer: Trainer
    had_other_attention: bool
    journal: Journal

    def for_generation(self) -> _Job:
        """With its adapters merged, and an example if it has none."""
        kinds, job = registry.wanted(self.options.formats or ()), self
        if GENERATE not in kinds:
            return job
        made_up = generator.made_up_call(self.model)
        if not (self.calls or self.inputs.args or self.inputs.kwargs):
            if others := [name for name in kinds if not name.startswith(GENERATE)]:
                raise Refusal("bad_inputs", f"The format {others[0]!r} needs an example input.")
            job = replace(job, inputs=replace(self.inputs, kwargs=made_up))
        merges = self.options.merge_lora or generator.has_lora(self.model)
        return replace(job, options=replace_fields(self.options, merge_lora=merges))

    def prepared_by_hand(self, prepare: Callable[[nn.Module], Any]) -> _Job:
        """The job after `prepare`. The trainer's outputs are compared with the model before it."""
        job, before = self, None
        if self.inputs.expected_outputs is not None or any(call.outputs for call in self.calls):
            bare = Options(method=self.options.method, require_proof=self.options.require_proof)
            export = replace(
                self, options=bare, inputs=replace(self.inputs, check_inputs=())
            ).begin()
            before = export.validated(export.declared())
            job = replace(
                self, model=before.flat.model, trainer=replace(self.trainer, global_hooks=())
            )
        was_proved = self.journal.proof == "trainer"
        job = replace(job, model=hand_prepared.applied(prepare, job.model))
        if was_proved and before and hand_prepared.is_unchanged(before, job.model):
            self.journal.details["proof_covers"] = hand_prepared.BOTH
            return job
        covers = hand_prepared.IN_TWO_STEPS if was_proved else hand_prepared.ONLY_FILES
        self.journal.details["proof_covers"] = covers
        return replace(
            job,
            calls=[call.inputs_only() for call in self.calls],
            inputs=replace(self.inputs, expected_outputs=None),
            options=replace_fields(
                self.options, require_proof=self.options.require_proof > was_proved
            ),
        )

    def begin(self) -> _Export:
        """Prepare the model, and run its example."""
        inputs, options, journal = self.inputs, self.options, self.journal
        brought = configs.configs_of(self.model, journal)
        is_recorded = bool(self.calls) and not (inputs.args or inputs.kwargs)
        calls = shortened(self.calls, self.model, options, has_example=is_recorded)
        example = calls[0].call if is_recorded else (inputs.args, inputs.kwargs)
        ready = prepared(self.model, example, options, self.trainer, journal)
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
            calls,
            inputs,
            options,
            self.trainer,
            lookups,
            coverage,
            journal,
            self.had_other_attention,
        )
        return _Export(ready, first, evidence, self.calls, brought)


@dataclass(frozen=True)
class _Export:
    ready: Prepared
    first: FirstCall
    evidence: Evidence
    whole_calls: Sequence[RecordedCall]
    configs: Mapping[str, dict[str, Any]]

    @property
    def journal(self) -> Journal:
        return self.evidence.journal

    def declared(self) -> Signature:
        return declare(self.first.flat.call, self.evidence.options.dynamic_axes)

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
        whole = (tensors_like_example(reference.flat, *each.call) for each in self.whole_calls)
        reference.samples = list(filter(None, whole))
        reference.accepts = evidence.inputs.accept_reduced
        return reference

    def deliver(self, reference: Reference, axes: FoundAxes | None) -> None:
        options, journal, trainer = self.evidence.options, self.journal, self.evidence.trainer
        journal.enter("convert")
        context = (
            VERSIONS,
            sorted(trainer.versions.items()),
            trainer.patches,
            self.evidence.inputs.prepare,
        )
        key = graph_key(self.evidence.coverage, reference, options, context, axes, journal)
        delivery.deliver(Conversion(reference, options, key, journal), self.configs)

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
