"""Prepares a rebuilt model for export, and shows that this has not changed what it computes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from torch import Tensor, nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.nesting import Steps, dotted, map_tensors
from offramp.snapshot.options import Options
from offramp.snapshot.weights.wrappers import inner_module
from offramp_export.journal import Journal
from offramp_export.model import prepare
from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import BoundCall, parameters_of
from offramp_export.model.state import State
from offramp_export.prepare import hooks
from offramp_export.reference import health
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.reference import Reference, copies
from offramp_export.refusal import Refusal
from offramp_export.trainer import Trainer

_ROUNDING = 5
"""Merging changes the order of sums in every layer: the precision times this is allowed, as RMS."""


@dataclass(frozen=True)
class Prepared:
    flat: FlatModel
    steps: tuple[str, ...]
    outputs_before: Mapping[Steps, Tensor]
    """For the example. Empty if no step was needed, or if the model ran only after them."""
    has_disabled_adapters: bool

    def check(self, reference: Reference) -> None:
        after = dict(zip(reference.output_paths, reference.example.outputs, strict=True))
        tolerance = AverageTolerance(_ROUNDING * reference.tolerance.precision)
        for path in self.outputs_before.keys() & after.keys():
            difference = tolerance.compare(self.outputs_before[path], after[path])
            if not difference.passes:
                raise self._refusal(f"{dotted(path) or 'output'!r} {difference.detail}")

    def _refusal(self, finding: str) -> Refusal:
        cure = "Drop merge_lora." if "merging its adapters" in self.steps else ""
        if cure and self.has_disabled_adapters:
            cure = "Merging applies its disabled adapters. Enable them, or drop merge_lora."
        steps = " and ".join(self.steps)
        message = f"The model computes something else after {steps}: the output {finding}. {cure}"
        return Refusal("preparation_changed", message.strip())


def prepared(
    model: nn.Module, example: Call, options: Options, trainer: Trainer, journal: Journal
) -> Prepared:
    """The model is changed in place."""
    model = inner_module(model).eval()
    call = BoundCall.bind(parameters_of(model, options.method), *example)
    tensors = (*prepare.named_tensors(model).values(), *call.tensors().values())
    if widen := prepare.has_bfloat16(tensors):
        # This comes first, since it is exact, and merging in bfloat16 would round an update away.
        prepare.upcast(model, journal.workspace.scratch)
        call = replace(call, arguments=map_tensors(call.arguments, prepare.widened))
        journal.log("bfloat16 was upcast: the artifacts take, compute in and return float32.")
    journal.details.update(method=options.method, upcast={"bfloat16": "float32"} if widen else {})
    flat = FlatModel(model, options.method, call, len(example[0]), widen)

    def run() -> dict[Steps, Tensor]:
        with State(model):
            outputs = flat.outputs_by_path(*copies(call.tensors().values()))
            return dict(zip(outputs, copies(outputs.values()), strict=True))

    hooks.install(model, trainer.global_hooks, run)
    steps, before = prepare.steps(model, merge_lora=options.merge_lora), {}
    if steps:
        with suppress(Exception):  # If the prepared model fails too, that is reported.
            before = run()
    disabled = any(vars(module).get("_disable_adapters") is True for module in model.modules())
    for step in steps.values():
        model = step(model)
    journal.details["preparation"] = list(steps)
    call = BoundCall.bind(
        parameters_of(model, options.method),
        *flat.call.with_tensors(list(call.tensors().values()), flat.positional),
    )
    ready = FlatModel(model, options.method, call, flat.positional, widen)
    if options.outputs:
        with health.explaining_failures(options.method, "the example"):
            ready.keep(options.outputs)
    return Prepared(
        ready,
        tuple(steps),
        before,
        disabled,
    )
