"""A part: one callable that becomes files, with the calls that those must repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from offramp_export.evidence.calls import PlannedCall
from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import Tensors, check_example
from offramp_export.plan.inputs import Interface
from offramp_export.prepare.preparation import Prepared
from offramp_export.reference import health
from offramp_export.reference.eager import FirstCall, first_call
from offramp_export.refusal import in_part
from offramp_export.request import Request


@dataclass(frozen=True)
class Part:
    prepared: Prepared
    interface: Interface
    first: FirstCall
    calls: Sequence[PlannedCall]
    samples: Sequence[Tensors]
    """The trainer's recorded inputs with all their rows, for calibration."""
    constants: dict[str, str]
    warnings: Sequence[str]
    whole: Part | None = None
    """If it has no calls of its own, the one in whose calls they were found."""

    @property
    def request(self) -> Request:
        return self.prepared.request

    @property
    def name(self) -> str:
        return self.request.part


def plan(prepared: Prepared, whole: Part | None = None) -> Part:
    with in_part(prepared.request.part):
        return _plan(prepared, whole)


def _plan(prepared: Prepared, whole: Part | None) -> Part:
    method, calls, options = prepared.method, prepared.calls, prepared.request.options
    interface = Interface(method, calls, options.input_names)
    check_example(interface.example)
    flat = FlatModel(
        method.model, method.name, interface.example, interface.positional, method.upcast
    )
    if options.outputs:
        with health.explaining_failures(method.name, "the example"):
            flat.keep(options.outputs)
    first = first_call(flat, options, prepared.request.inputs.accept_reduced)
    planned = [interface.planned(call, first) for call in calls]
    prepared.check(planned[0].outputs, first.tolerance)
    own = interface.example.arguments | calls[0].arguments[1]
    constants = {
        name: repr(value)[:80]
        for name, value in interface.example.constants().items()
        # What lies inside a recorded batch is the user's data, but for the words that travel.
        if calls[0].is_written or name in own or type(value) is str
    }
    samples = list(filter(None, map(interface.tensors_of, prepared.whole_calls)))
    warnings = [*first.warnings, *(each.warning for each in planned if each.warning)]
    return Part(prepared, interface, first, planned, samples, constants, warnings, whole)
