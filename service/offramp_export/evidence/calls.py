"""Every call that a job is given, in one list. No later stage drops one without its reason."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot.format import inputs
from offramp.snapshot.format.description import Sample, SampleOutput
from offramp.snapshot.format.samples import TF32_BITS, RecordedCall, mantissa_bits, thinned
from offramp.snapshot.nesting import dotted, leaves
from offramp.snapshot.rebuild.plain import AS_SENT
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.inventory import Inventory
from offramp_export.model.flat import Outputs, is_output
from offramp_export.model.signature import Tensors
from offramp_export.request import Request

EXAMPLE = "the example"


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    recorded: RecordedCall
    """Its arguments, and any outputs that the trainer got with the snapshot's weights."""
    is_written: bool = False
    """Whether the user wrote it, as the example or in `check_inputs`."""
    has_expected_outputs: bool = False
    """Whether its outputs are the option of that name."""

    @property
    def arguments(self) -> inputs.Call:
        return self.recorded.call

    @property
    def is_shortened(self) -> bool:
        return self.recorded.sample.is_shortened

    def inputs_only(self) -> Call:
        return replace(self, recorded=self.recorded.inputs_only())

    def planned(
        self, tensors: Tensors, outputs: Outputs, note: str = "", *, is_filled: bool = False
    ) -> PlannedCall:
        return PlannedCall(self, outputs, tensors, note, is_filled)

    def left_out(self, outputs: Outputs, reason: str, *, is_chosen: bool = False) -> PlannedCall:
        warning = "" if is_chosen else f"The files were not tried on {self.name}. {reason}"
        return PlannedCall(self, outputs, None, reason, warning=warning)


@dataclass(frozen=True, eq=False)
class PlannedCall:
    call: Call
    outputs: Outputs
    """Those of the prepared model. Empty if it cannot make the call."""
    tensors: Tensors | None
    """The call as the files take it. None if they cannot."""
    note: str = ""
    is_filled: bool = False
    """Whether some of those stand for inputs that it lacks."""
    warning: str = ""

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def is_written(self) -> bool:
        return self.call.is_written


def of(request: Request) -> list[Call]:
    """The example comes first. Call it before the model is changed."""
    given = request.inputs
    recorded = _for_these_weights(request.trainer.recorded, request.model)
    example, written = (given.args, given.kwargs), []
    checks = [
        Call(f"check_inputs[{number}]", RecordedCall(call), is_written=True)
        for number, call in enumerate(given.check_inputs)
    ]
    calls = [Call(f"recorded call {n}", c) for n, c in enumerate(recorded) if any(c.call)]
    if any(example):
        result = next((each for each in recorded if not any(each.call)), RecordedCall(example))
        written = [Call(EXAMPLE, replace(result, call=example), is_written=True)]
    else:  # The one with the most inputs is the nearest to what the files will take.
        calls.sort(key=lambda call: -len(call.recorded.tensors))
    found = [*written, *calls, *checks]
    if given.expected_outputs is not None and found:
        expected = _as_recorded(found[0].arguments, given.expected_outputs, request.model)
        found[0] = replace(found[0], recorded=expected, has_expected_outputs=True)
    return found


def _for_these_weights(calls: Sequence[RecordedCall], model: nn.Module) -> list[RecordedCall]:
    if not any(call.checksums is not None for call in calls):
        return list(calls)
    inventory = Inventory.of(model)
    packed = {key: vars(t)[AS_SENT] for key, t in inventory.state.items() if hasattr(t, AS_SENT)}
    ours = Checksums.of(replace(inventory, earlier=packed))
    return [
        call if call.checksums is None or ours.agree_with(call.checksums) else call.inputs_only()
        for call in calls
    ]


def _as_recorded(call: inputs.Call, result: Any, model: nn.Module) -> RecordedCall:
    outputs = {
        dotted(steps): torch.as_tensor(leaf)
        for steps, leaf in leaves(result)
        if is_output(leaf) and isinstance(leaf, Tensor | int | float)
    }
    dtypes = {tensor.dtype for tensor in (*outputs.values(), *model.parameters())}
    described = tuple(SampleOutput(path, tuple(t.shape), 1) for path, t in outputs.items())
    # They may come from a GPU.
    sample = Sample(described, min(mantissa_bits(dtypes), TF32_BITS))
    return RecordedCall(call, sample, [thinned(tensor, 1) for tensor in outputs.values()])
