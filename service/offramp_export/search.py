"""The search for files that pass validation: one loop, in which each turn tries one candidate.

A candidate is a route to a format, with a choice of axes. All formats share the axes, so when one
has no route left, all begin again with the next choice.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from offramp_export.cache.key import FoundAxes, graph_key
from offramp_export.cache.store import CachedGraph
from offramp_export.formats import registry
from offramp_export.formats.attempts import (
    Made,
    RouteAttempt,
    next_route,
    rejected,
    settle,
    try_route,
)
from offramp_export.formats.base import Format
from offramp_export.formats.registry import Formats
from offramp_export.formats.reusable import Reusable
from offramp_export.manifest import FormatEntry
from offramp_export.plan.choices import Choice, Choices, Failed
from offramp_export.plan.part import Part
from offramp_export.plan.probing import ProbedCall, probe
from offramp_export.progress import Progress
from offramp_export.refusal import Refusal
from offramp_export.trace.conversion import Conversion


@dataclass(frozen=True)
class Bundle:
    """Files that have passed, all with one choice of axes."""

    part: Part
    choice: Choice
    conversion: Conversion
    calls: Sequence[ProbedCall]
    made: Sequence[Made] = ()
    format: Format | None = None
    """The one that is being made, and its `attempts` so far."""
    attempts: Sequence[RouteAttempt] = ()
    left_out: Mapping[str, FormatEntry] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    graphs: Sequence[CachedGraph] = ()
    """For the run's later jobs."""


@dataclass(frozen=True)
class Converter:
    part: Part
    versions: Mapping[str, str]
    folder: Path
    progress: Progress

    def begin(self, choice: Choice, before: Conversion | None = None) -> Bundle:
        request, first, trainer = self.part.request, self.part.first, self.part.request.trainer
        self.progress.enter("validate")
        reference, calls = probe(self.part, choice)
        self.progress.enter("convert")
        found = None
        if choice.is_found:
            found = FoundAxes.of(
                first.coverage.code_digest(request.part),
                reference.signature,
                choice.axes,
                choice.notes,
            )
        versions = self.versions, sorted(trainer.versions.items())
        context = versions, trainer.patches, request.inputs.prepare
        key = graph_key(first.coverage, reference, request.options, context, found)
        code = first.coverage.model_code
        conversion = Conversion(
            reference, key, request, self.folder, self.progress, code, choice.hurry
        )
        if before is not None:
            conversion.take_over(before)
        return Bundle(self.part, choice, conversion, calls, warnings=choice.notes)


def search(converter: Converter, choices: Choices, wanted: Formats) -> Bundle:
    """The wanted formats, with the best axes that all can have. Raises if there are none."""
    kinds = registry.in_order(wanted)
    bundle = converter.begin(next(choices))
    while len(bundle.made) < len(kinds) or bundle.choice.is_trial:
        try:
            if len(bundle.made) < len(kinds):
                bundle = _advance(bundle, kinds)
                continue
            failed = None
        except Refusal as refusal:
            failed = Failed(refusal, bundle.conversion.reference.boundaries)
        for made in bundle.made:
            made.format.discard()
        bundle = converter.begin(choices.send(failed), bundle.conversion)
    return _finished(bundle, wanted)


def search_optional(beside: Bundle, name: str) -> Bundle:
    """One more format with a bundle's axes, or else a warning that says why not."""
    kinds = registry.wanted([name])
    format = kinds[name](name, beside.conversion)
    assert isinstance(format, Reusable)
    bundle, graph = (
        Bundle(beside.part, beside.choice, beside.conversion, beside.calls, format=format),
        None,
    )
    if format.earlier and format.earlier.history.refusal:  # A run finds that out only once.
        reason, routes = format.earlier.history.refusal, format.earlier.history.rejected_routes
    else:
        try:
            while not bundle.made:
                bundle = _advance(bundle, kinds)
            return _finished(bundle, kinds)
        except Refusal as refusal:
            reason, routes = refusal.message, rejected(bundle.attempts)
            graph = format.refusal_to_keep(refusal, routes)
        except MemoryError:
            format.discard()
            reason, routes = "The job ran out of memory while making it.", rejected(bundle.attempts)
    return replace(
        bundle,
        left_out={name: FormatEntry(rejected_routes=routes)},
        warnings=[f"{format.file} was left out. {reason}"],
        graphs=[graph] if graph else [],
    )


def _advance(bundle: Bundle, kinds: Formats) -> Bundle:
    """Try the next route, or settle the format if it needs no other. Raises if none has passed."""
    if (format := bundle.format) is None:
        name, kind = list(kinds.items())[len(bundle.made)]
        source = next((each.format for each in bundle.made if each.format.name == kind.needs), None)
        format = kind(name, bundle.conversion, source)
    if route := next_route(format, bundle.attempts):
        return replace(bundle, format=format, attempts=try_route(format, route, bundle.attempts))
    made = settle(format, bundle.attempts)
    bundle.conversion.hurry = None  # The axes have been paid for.
    return replace(bundle, made=[*bundle.made, made], format=None, attempts=())


def _finished(bundle: Bundle, wanted: Collection[str]) -> Bundle:
    """Without the formats that only served to make others."""
    for each in bundle.made:
        if each.format.name not in wanted:
            each.format.discard()
    of_files = (warning for each in bundle.made for warning in each.warnings)
    return replace(
        bundle,
        made=[each for each in bundle.made if each.format.name in wanted],
        warnings=[*bundle.warnings, *bundle.conversion.reference.warnings(), *of_files],
        graphs=[each.graph for each in bundle.made if each.graph],
    )
