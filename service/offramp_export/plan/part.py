"""A part: one callable that becomes files, with the calls that those must repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from offramp.snapshot.options import Options
from offramp_export.evidence.calls import PlannedCall
from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import Tensors, check_example
from offramp_export.plan.inputs import Interface
from offramp_export.prepare.preparation import Prepared
from offramp_export.reference import health
from offramp_export.reference.eager import FirstCall, first_call


@dataclass(frozen=True)
class Part:
    name: str
    """Its folder in the export. That of a model in one part is the export's own."""
    first: FirstCall
    calls: Sequence[PlannedCall]
    samples: Sequence[Tensors]
    """The trainer's recorded inputs with all their rows, for calibration."""
    constants: dict[str, str]
    warnings: Sequence[str]


def plan(prepared: Prepared, options: Options) -> Part:
    method, calls = prepared.method, prepared.calls
    interface = Interface(method, calls)
    check_example(interface.example)
    flat = FlatModel(
        method.model, method.name, interface.example, interface.positional, method.upcast
    )
    if options.outputs:
        with health.explaining_failures(method.name, "the example"):
            flat.keep(options.outputs)
    first = first_call(flat, options, prepared.accept_reduced)
    planned = [interface.planned(call, first) for call in calls]
    prepared.check(planned[0].outputs, first.tolerance)
    constants = {
        name: repr(value)[:80]
        for name, value in interface.example.constants().items()
        # What lies inside a recorded batch is the user's data.
        if calls[0].is_written or "." not in name
    }
    samples = list(filter(None, map(interface.tensors_of, prepared.whole_calls)))
    warnings = [*first.warnings, *(each.warning for each in planned if each.warning)]
    return Part("", first, planned, samples, constants, warnings)
