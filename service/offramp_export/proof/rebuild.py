"""Decides what is known of the first link: that the rebuilt model is the trainer's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType
from typing import Any

from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.options import Options
from offramp.snapshot.rebuild.absent import is_absent
from offramp.snapshot.rebuild.plain import AS_SENT
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.inventory import Inventory
from offramp_export.cache.key import Coverage
from offramp_export.journal import Journal
from offramp_export.model.signature import Tensors, misfit
from offramp_export.model.state import State
from offramp_export.proof import expected, libraries, recorded, set_order
from offramp_export.proof.recorded import Differs, Inconclusive, Output
from offramp_export.proof.surroundings import Lookups
from offramp_export.reference.eager import tensors_like_example
from offramp_export.reference.reference import Probe, Reference
from offramp_export.refusal import Refusal, some, summary
from offramp_export.trainer import Trainer


def for_these_weights(calls: Sequence[RecordedCall], model: nn.Module) -> list[RecordedCall]:
    """The calls, without the outputs that other weights gave. Call it before changing the model."""
    if not any(call.checksums is not None for call in calls):
        return list(calls)
    inventory = Inventory.of(model)
    packed = {key: vars(t)[AS_SENT] for key, t in inventory.state.items() if hasattr(t, AS_SENT)}
    ours = Checksums.of(replace(inventory, earlier=packed))
    return [
        call if call.checksums is None or ours.agree_with(call.checksums) else call.inputs_only()
        for call in calls
    ]


@dataclass
class Evidence:
    """What the trainer computed, for as many conversions as one job tries."""

    calls: Sequence[RecordedCall]
    inputs: Inputs
    options: Options
    trainer: Trainer
    lookups: Lookups
    coverage: Coverage
    journal: Journal
    had_other_attention: bool = False
    _doubts: list[str] = field(default_factory=list)
    _has_searched: bool = False

    def add_to(self, reference: Reference) -> None:
        """Make the recorded calls probes, and have every artifact compared with the trainer.

        Raises:
            Refusal: The rebuilt model is not the trainer's, or a proof was required.
        """
        self._doubts.clear()
        matched: list[tuple[Probe, list[Output]]] = []
        if (given := self.inputs.expected_outputs) is not None:
            outputs = expected.compare(reference, given, self.options, self._suspects(reference))
            matched.append((reference.example, outputs))
        for number, call in enumerate(self.calls):
            probe = self._probe(reference, f"recorded call {number}", call)
            if probe and (outputs := self._compare(reference, probe, call)):
                matched.append((probe, outputs))
        proving = [(probe, outputs) for probe, outputs in matched if probe in reference.probes]
        reference.checks += [partial(recorded.check_artifact, reference, *each) for each in proving]
        self.journal.proof = "trainer" if proving else "rebuild"
        self.journal.details["trainer_outputs"] = {
            probe.name: max(output.error(probe.outputs) for output in outputs)
            for probe, outputs in proving
        }
        if not proving and self.options.require_proof:
            raise Refusal("no_proof", f"require_proof=True, but {self._why_unproved()}.")
        if not matched:
            for doubt in self._doubts[:1]:
                self.journal.warn(f"The files were not compared with the trainer, since {doubt}.")
            self._search(reference)

    def _probe(self, reference: Reference, name: str, call: RecordedCall) -> Probe | None:
        if not any(call.call):
            return reference.example
        tensors = tensors_like_example(reference.flat, *call.call)
        if tensors is None:
            return None
        example = reference.example
        if all(
            a.shape == b.shape and a.equal(b) for a, b in zip(tensors, example.inputs, strict=True)
        ):
            return example
        try:
            probe = Probe(
                name,
                tensors,
                reference.run(tensors),
                reference.signature.sizes_of(tensors),
                given=True,
            )
        except Exception as error:
            self.journal.log(f"The worker's model raises {summary(error)} on {name}.")
            return None
        if misfit(reference.signature, tensors) is None:
            reference.probes.append(probe)
        return probe

    def _compare(self, reference: Reference, probe: Probe, call: RecordedCall) -> list[Output]:
        if not call.outputs:
            return []
        try:
            return recorded.compare(reference, probe, call, skips_padding=self.had_other_attention)
        except Inconclusive as doubt:
            self._doubts.append(str(doubt))
        except Differs as difference:
            if excuse := self._excuse(reference, probe, call):
                self._doubts.append(excuse)
                return []
            raise Refusal(
                "trainer_mismatch",
                f"The worker's model does not compute what the trainer's did: on {probe.name}, "
                f"{difference}. {self._suspects(reference, call)}",
            ) from None
        return []

    def _excuse(self, reference: Reference, probe: Probe, call: RecordedCall) -> str:
        """Why the trainer's own model would not give the recorded outputs any more."""
        if changed := [
            name for name in call.sample.changed_attributes if self.coverage.names(name)
        ]:
            return f"{some(changed)} changed between the recorded call and submit()"
        if call.sample.is_shortened and not recorded.treats_rows_alone(reference.run, probe.inputs):
            return "`max_bytes` left out rows of a batch, on which the others depend"
        return ""

    def _suspects(self, reference: Reference, call: RecordedCall | None = None) -> str:
        trainer = self.trainer
        found = [
            *trainer.differing_libraries().values(),
            *self.lookups.suspects(trainer.surroundings),
        ]
        if sets := set_order.sets_in_use(reference.flat.model, self.coverage.user_code):
            found.append(f"It may walk a set, whose order differs between processes: {some(sets)}.")
        if trainer.patches:
            found.append(f"The trainer has patched {some(trainer.patch_names())}.")
        if call and call.sample.had_labels:
            found.append("The trainer's call had labels, which the export leaves out.")
        return " ".join(found) or (
            "Look for state that does not travel: a patch, a setting or a hook in an installed "
            "library, or something that was changed since that call."
        )

    def _why_unproved(self) -> str:
        if self._doubts:
            return self._doubts[0]
        if any(call.outputs for call in self.calls):
            return "no recorded call has the example's arguments and fits its axes"
        if self.calls:
            return (
                "the recorded outputs are not those of these weights. Submit right after a "
                "validation, with every module in eval mode"
            )
        return "the trainer sent no outputs. Call exporter.watch(model), or pass expected_outputs"

    def _search(self, reference: Reference) -> None:
        """With nothing to compare with, look for the known ways in which a worker differs."""
        trainer, base = self.trainer, reference.base
        for (_, _, value), name in zip(trainer.patches, trainer.patch_names(), strict=True):
            if is_absent(value):
                self.journal.warn(
                    f"The trainer has patched {name} with code that the worker lacks."
                )
        differing = trainer.differing_libraries()
        for sentence in differing.values():
            self.journal.warn(sentence)

        def is_unchanged() -> bool | None:
            try:
                with State(reference.flat.model), _without_memos(self.coverage.user_code):
                    outputs: Tensors = reference.run(base.inputs)
            except Exception:
                return None
            differences = map(reference.tolerance.compare, base.outputs, outputs)
            return len(outputs) == len(base.outputs) and all(each.passes for each in differences)

        if trainer.surroundings is not None:
            self.lookups.check(trainer.surroundings, is_unchanged, self.journal.warn)
        if not self._has_searched:
            self._has_searched = True
            sets = set_order.sets_in_use(reference.flat.model, self.coverage.user_code)
            set_order.check(sets, trainer, reference.tolerance.precision)
            if "transformers" in differing:
                libraries.check_second_build(reference, differing["transformers"])


@contextmanager
def _without_memos(user_code: Mapping[CodeType, dict[str, Any]]) -> Iterator[None]:
    """A function under `functools.cache` would give its first answer, whatever has changed."""
    memos = []
    for code, namespace in user_code.items():
        first, *rest = code.co_qualname.split(".")
        function: Any = namespace.get(first)
        for name in rest:
            function = getattr(function, name, None)
        if hasattr(function, "cache_clear"):
            memos.append(function.cache_clear)
    for clear in memos:
        clear()
    try:
        yield
    finally:
        for clear in memos:
            clear()
