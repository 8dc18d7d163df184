"""Makes the formats that a job asks for into one bundle, and describes it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from offramp_export.formats import registry
from offramp_export.formats.base import Format
from offramp_export.formats.reusable import Reusable
from offramp_export.formats.torchscript import TorchScript
from offramp_export.journal import Journal
from offramp_export.prepare import configs
from offramp_export.reference.reference import Reference
from offramp_export.refusal import Refusal
from offramp_export.trace.conversion import Conversion
from offramp_export.workspace import to_json


def deliver(conversion: Conversion, brought: Mapping[str, dict[str, Any]]) -> None:
    """`brought` are the model's own configs."""
    journal, asked = conversion.journal, conversion.options.formats
    try:
        _deliver_all(conversion, ["onnx"] if asked is None else asked)
        configs.publish(brought, journal)
        if asked is None:
            _describe(conversion.reference, journal)
            journal.workspace.interim_report.write_bytes(to_json(journal.report()))
            _deliver_if_possible(TorchScript("torchscript", conversion))
    finally:
        _describe(conversion.reference, journal)


def _deliver_all(conversion: Conversion, names: Collection[str]) -> None:
    wanted = registry.wanted(names)
    formats: dict[str, Format] = {}
    for name, kind in registry.in_order(wanted).items():
        formats[name] = kind(name, conversion, formats[kind.needs] if kind.needs else None)
        formats[name].deliver()
    for name, format in formats.items():
        if name in wanted:
            _list(format)
        else:
            format.discard()
            del conversion.journal.details["formats"][name]


def _list(format: Format) -> None:
    journal = format.conversion.journal
    journal.artifacts += [
        p.relative_to(journal.workspace.output).as_posix() for p in format.written()
    ]


def _deliver_if_possible(format: Reusable) -> None:
    journal = format.conversion.journal
    try:
        format.deliver_unless_hopeless()
    except Refusal as refusal:
        journal.warn(f"{format.file} was left out. {refusal.message}")
    except MemoryError:
        format.discard()
        journal.warn(f"{format.file} was left out: the job ran out of memory while making it.")
    else:
        _list(format)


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
