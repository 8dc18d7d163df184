"""Adds to a request what the trainer has computed, for the worker to compare its files with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs
from torch import nn

from offramp.snapshot.capture.settings import ModelSettings
from offramp.snapshot.format.description import Lineage
from offramp.snapshot.format.inputs import Call, Inputs
from offramp.snapshot.options import Options
from offramp.snapshot.take import Request, list_weights
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import recording
from offramp.submit.example import run_example
from offramp.submit.watching import Samples
from offramp.submit.witness import Candidate, Witness
from offramp.upload.submission import Submission

_CONSOLIDATED = (
    "one rank cannot run a sharded model with `state_dict`. Submit an unsharded copy of the model, "
    "which may be on the meta device, or pass `expected_outputs`"
)
_SHARDED = (
    "one rank cannot run a sharded model. Add `exporter.watch(model)` on every rank, and submit "
    "right after a validation"
)


@dataclass(frozen=True)
class Called:
    """The model, or a part of it, with calls of its own."""

    inputs: Inputs
    options: Options
    samples: Samples

    @property
    def written(self) -> Call | None:
        inputs = self.inputs
        return (inputs.args, inputs.kwargs) if inputs.args or inputs.kwargs else None

    @property
    def is_expected(self) -> bool:
        return self.inputs.expected_outputs is not None

    def proving(self) -> list[recording.Recording]:
        return self.samples.proving(self.written, any_shape=bool(self.options.dynamic_axes))

    def run(self, inventory: Inventory) -> str:
        model, weights = inventory.model, inventory.earlier
        return run_example(model, self.samples, self.written, alone=True, weights=weights)


@dataclass(frozen=True)
class Evidence:
    """For one snapshot."""

    request: Request
    inventory: Inventory
    """With the snapshot's weights as its `earlier` ones, where they are not the model's."""
    weights: Weights
    called: Mapping[str, Called]
    """By the name of the part, which is empty for the whole."""
    state_dict: Mapping[str, Any] | None
    problem: str | None = None
    """Once the examples have run, why one gave no result, if it gave none."""

    @staticmethod
    def of(
        request: Request,
        inventory: Inventory,
        weights: Weights,
        called: Mapping[str, Called],
        state_dict: Mapping[str, Any] | None,
    ) -> Evidence:
        if state_dict is not None:
            keys = ((key, weights.keys.get(id(own))) for key, own in inventory.state.items())
            given = {key: weights.tensors[stored] for key, stored in keys if stored}
            inventory = replace(inventory, earlier=given)
        return Evidence(request, inventory, weights, called, state_dict)

    def with_example_run(self, take_stock: Callable[[nn.Module], Inventory]) -> Evidence:
        """Stock is taken anew, since a first call may change how a model holds its weights."""
        lacking = (each for each in self.called.values() if not each.is_expected)
        problems = [self._why_not_run or each.run(self.inventory) for each in lacking]
        inventory = take_stock(self.inventory.model)
        weights = list_weights(inventory, self.state_dict)
        again = Evidence.of(self.request, inventory, weights, self.called, self.state_dict)
        return replace(again, problem=next(filter(None, problems), ""))

    def forget_examples(self) -> None:
        """The next snapshot may have others."""
        for each in self.called.values():
            each.samples.of_example = None

    @property
    def variant(self) -> str:
        """Other options, or another flag in a written example, need a proof of their own."""
        written = {name: each.written for name, each in self.called.items()}
        forms = {name: call and recording.forms_of(call) for name, call in written.items()}
        return repr((self.request.options, forms))

    @property
    def _why_not_run(self) -> str:
        inventory = self.inventory
        if inventory.has_shards and self.state_dict is not None:
            return _CONSOLIDATED
        is_swapped = inventory.has_shards and inventory.earlier
        return _SHARDED if inventory.is_sharded or is_swapped else ""

    def added(self) -> Request:
        recorded, are_stale = [], False
        for name, each in self.called.items():
            calls, is_stale = each.samples.for_snapshot(self.inventory, each.written)
            recorded += [replace(c, sample=structs.replace(c.sample, part=name)) for c in calls]
            are_stale |= is_stale
        problems = (each.samples.problem for each in self.called.values() if not each.written)
        unrecorded = next(filter(None, problems), "")
        return replace(
            self.request, recorded=recorded, samples_are_stale=are_stale, unrecorded=unrecorded
        )

    def lineage(self, witness: Witness, submission: Submission, settings: ModelSettings) -> Lineage:
        proving = [each.proving() for each in self.called.values() if not each.is_expected]

        def are_current() -> bool:
            now = Checksums.of(self.inventory).values()
            attributes = recording.attributes_of(self.inventory)
            return all(
                any(
                    each.checksums is not None
                    and each.checksums.values() == now
                    and not any(map(settings.reach.needs, each.changed(attributes)))
                    for each in recordings
                )
                for recordings in proving
            )

        candidate = Candidate(
            submission.job_id,
            settings,
            is_watched=any(each.samples for each in self.called.values()),
            has_outputs=all(proving),
            are_current=lambda: not proving or are_current(),
            has_run=self.problem is not None,
            why_none=self.problem or self._why_not_run,
        )
        return witness.lineage(candidate, insists=submission.dry_run)
