"""Adds to a request what the trainer has computed, for the worker to compare its files with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from offramp.snapshot import prompts
from offramp.snapshot.capture.settings import ModelSettings
from offramp.snapshot.format.description import Lineage
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.options import GENERATE
from offramp.snapshot.take import Request, list_weights
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.wrappers import inner_module
from offramp.submit import recording
from offramp.submit.example import run_example
from offramp.submit.watching import Samples
from offramp.submit.witness import Candidate, Witness
from offramp.upload.submission import Submission

_GENERATING = {GENERATE, "onnx-fp16", "onnx-int8"}
_CONSOLIDATED = (
    "one rank cannot run a sharded model with `state_dict`. Submit an unsharded copy of the model, "
    "which may be on the meta device, or pass `expected_outputs`"
)
_SHARDED = (
    "one rank cannot run a sharded model. Add `exporter.watch(model)` on every rank, and submit "
    "right after a validation"
)


@dataclass(frozen=True)
class Evidence:
    """For one snapshot."""

    request: Request
    inventory: Inventory
    """With the snapshot's weights as its `earlier` ones, where they are not the model's."""
    weights: Weights
    samples: Samples
    state_dict: Mapping[str, Any] | None
    problem: str | None = None
    """Once the example has run, why it gave no result, if it gave none."""

    @staticmethod
    def of(
        request: Request,
        inventory: Inventory,
        weights: Weights,
        samples: Samples | None,
        state_dict: Mapping[str, Any] | None,
    ) -> Evidence:
        if samples is None or samples.method != request.options.method:
            samples = Samples(request.options.method)
        if state_dict is not None:
            keys = ((key, weights.keys.get(id(own))) for key, own in inventory.state.items())
            given = {key: weights.tensors[stored] for key, stored in keys if stored}
            inventory = replace(inventory, earlier=given)
        return Evidence(request, inventory, weights, samples, state_dict)

    def with_example_run(self, take_stock: Callable[[nn.Module], Inventory]) -> Evidence:
        """Stock is taken anew, since a first call may change how a model holds its weights."""
        problem, inventory = self._run_example(), take_stock(self.inventory.model)
        weights = list_weights(inventory, self.state_dict)
        again = Evidence.of(self.request, inventory, weights, self.samples, self.state_dict)
        return replace(again, problem=problem)

    @property
    def variant(self) -> str:
        """Other options, or another flag in a written example, need a proof of their own."""
        return repr((self.request.options, self._written and recording.forms_of(self._written)))

    @property
    def _why_not_run(self) -> str:
        inventory = self.inventory
        if inventory.has_shards and self.state_dict is not None:
            return _CONSOLIDATED
        is_swapped = inventory.has_shards and inventory.earlier
        return _SHARDED if inventory.is_sharded or is_swapped else ""

    @property
    def _written(self) -> Call | None:
        inputs = self.request.inputs
        return (inputs.args, inputs.kwargs) if inputs.args or inputs.kwargs else None

    def _run_example(self) -> str:
        if self._why_not_run or self.request.inputs.expected_outputs is not None:
            return self._why_not_run
        model, made_up = self.inventory.model, None
        if self._written is None and set(self.request.options.formats or ["onnx"]) <= _GENERATING:
            found = prompts.pretrained(inner_module(model))
            made_up = ((), prompts.made_up_call(found)) if found and found.can_generate() else None
        weights = self.inventory.earlier
        return run_example(
            model, self.samples, self._written, alone=True, weights=weights, made_up=made_up
        )

    def added(self) -> Request:
        calls, are_stale = self.samples.for_snapshot(self.inventory, self._written)
        unrecorded = "" if self._written else self.samples.problem
        return replace(
            self.request, recorded=calls, samples_are_stale=are_stale, unrecorded=unrecorded
        )

    def lineage(self, witness: Witness, submission: Submission, settings: ModelSettings) -> Lineage:
        options, written = self.request.options, self._written
        is_expected = self.request.inputs.expected_outputs is not None
        proving = self.samples.proving(written, any_shape=bool(options.dynamic_axes))

        def are_current() -> bool:
            now = Checksums.of(self.inventory).values()
            attributes = recording.attributes_of(self.inventory)
            return any(
                each.checksums is not None
                and each.checksums.values() == now
                and not any(map(settings.reach.needs, each.changed(attributes)))
                for each in proving
            )

        candidate = Candidate(
            submission.job_id,
            settings,
            is_watched=bool(self.samples),
            has_outputs=is_expected or bool(proving),
            are_current=lambda: is_expected or are_current(),
            has_run=self.problem is not None,
            why_none=self.problem or self._why_not_run,
        )
        return witness.lineage(candidate, insists=submission.dry_run)
