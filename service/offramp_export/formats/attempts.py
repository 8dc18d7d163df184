"""Trying one route to a format, and what the attempts at all of them come to."""

from __future__ import annotations

import errno
import shutil
import textwrap
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from offramp_export.cache.store import CachedGraph
from offramp_export.formats.base import Format
from offramp_export.formats.failure import route_failed
from offramp_export.formats.timing import glance_ms, latencies_ms
from offramp_export.manifest import FormatEntry, RejectedRoute
from offramp_export.model.signature import Tensors
from offramp_export.progress import log, muted
from offramp_export.reference.artifact import Findings, Runner
from offramp_export.reference.reference import Probe
from offramp_export.refusal import NoRoom, NotApplicable, Refusal, TooSlow, short_traceback
from offramp_export.workspace import FULL_BYTES

_CLEARLY, _NOISE_MS = 0.9, 0.05

# When every route fails, the reason that says most about the model is the one reported.
_MOST_TELLING = (
    "unstable",
    "size_dependent_branch",
    "value_dependent_branch",
    "precision_lost",
    "mismatch",
    "conversion_failed",
)


@dataclass(frozen=True)
class Passed:
    run: Runner
    findings: Findings
    stamp: object
    """Of the files that `run` was loaded from."""
    aside: Mapping[Path, Path] = field(default_factory=dict)
    """Where each of its files lies while other routes are tried."""


@dataclass(frozen=True)
class RouteAttempt:
    route: str
    refusal: Refusal | None = None
    passed: Passed | None = None
    """Of a format's attempts, only the best that passed has this."""
    latency_ms: float | None = None


@dataclass(frozen=True)
class Made:
    format: Format
    entry: FormatEntry
    warnings: Sequence[str]
    graph: CachedGraph | None
    answers: Mapping[Probe, Tensors]
    """What validation has already got from the files, for as long as they have this `stamp`."""
    stamp: object


def next_route(format: Format, attempts: Sequence[RouteAttempt]) -> str | None:
    route = next(iter(list(format.all_routes)[len(attempts) :]), None)
    passed = [each.route for each in attempts if each.passed]
    return route if not passed or {route, *passed} <= {*format.rivals} else None


def try_route(format: Format, route: str, earlier: Sequence[RouteAttempt]) -> list[RouteAttempt]:
    """The attempts with this one. Raises what no other route could mend."""
    format.conversion.progress.enter("validate")
    format.add_probes(route)
    try:
        run = _write_and_load(format, route)
        stamp = format.stamp()
        passed = Passed(run, format.validate(run), stamp)
    except NotApplicable:
        return [*earlier, RouteAttempt(route)]
    except Refusal as refusal:
        format.discard()
        if refusal.code not in _MOST_TELLING or isinstance(refusal, TooSlow):
            raise
        log(f"{format.name}: rejected the route '{route}'. {refusal.message}")
        if refusal.__cause__:
            log(textwrap.indent(short_traceback(refusal.__cause__), "    "))
        # A copy, since the traceback holds the loaded artifact and its memory.
        copy = Refusal(
            refusal.code, refusal.message, refusal.lines, refusal.inputs, refusal.wrong_at
        )
        return [*earlier, RouteAttempt(route, copy)]
    if route in format.rivals:
        return _race(format, route, passed, earlier)
    return [*earlier, RouteAttempt(route, passed=passed)]


def _write_and_load(format: Format, route: str) -> Runner:
    progress = format.conversion.progress
    try:
        progress.enter(format.stage)
        format.path.parent.mkdir(parents=True, exist_ok=True)
        with muted():
            format.all_routes[route](format.path)
        progress.enter("validate")
        return format.load_route(route)
    except (MemoryError, NotApplicable, TooSlow):
        raise
    except Exception as error:
        if isinstance(error, Refusal) and error.code in _MOST_TELLING:
            raise
        # A full disk is no fault of the route's. It shows only until the partial file is gone.
        no_space = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        if no_space or shutil.disk_usage(format.path.parent).free < FULL_BYTES:
            raise NoRoom from error
        raise route_failed(error, route, format.conversion.reference) from error


def _race(
    format: Format, route: str, passed: Passed, earlier: Sequence[RouteAttempt]
) -> list[RouteAttempt]:
    """It is timed in turns with the best so far, and has to beat that clearly."""
    best = next((each.passed for each in earlier if each.passed), passed)
    ours, theirs = latencies_ms([format.workload(each.run) for each in (passed, best)])
    if best is not passed and ours >= _CLEARLY * theirs - _NOISE_MS:
        format.discard()
        return [*earlier, RouteAttempt(route, latency_ms=ours)]
    for path in best.aside.values():
        path.unlink()
    scratch = format.conversion.request.scratch
    aside = {path: path.rename(scratch / uuid.uuid4().hex) for path in format.written()}
    beaten = (replace(each, passed=None) for each in earlier)
    return [*beaten, RouteAttempt(route, passed=replace(passed, aside=aside), latency_ms=ours)]


def rejected(attempts: Sequence[RouteAttempt]) -> list[RejectedRoute]:
    return [RejectedRoute(each.route, each.refusal.message) for each in attempts if each.refusal]


def settle(format: Format, attempts: Sequence[RouteAttempt]) -> Made:
    """Put the winner's files in place and describe them, or raise the most telling refusal."""
    winner = next((each for each in attempts if each.passed), None)
    if winner is None or winner.passed is None:
        raise _most_telling(format, {a.route: a.refusal for a in attempts if a.refusal})
    run, findings = winner.passed.run, winner.passed.findings
    for path, kept in winner.passed.aside.items():
        kept.rename(path)
    written = format.written()
    entry = FormatEntry(
        file=format.file,
        files=[path.relative_to(format.conversion.folder).as_posix() for path in written],
        size=format.size(),
        route=winner.route,
        rejected_routes=rejected(attempts),
        max_abs_error=findings.max_abs_error,
        tolerance_used=findings.tolerance_used,
        probes=findings.probes,
        rounding_sensitive_probes=findings.rounding_sensitive_probes,
        latency_ms_by_route={a.route: a.latency_ms for a in attempts if a.latency_ms is not None},
    )
    entry = format.describe(findings.closeness.into(entry) if findings.closeness else entry, run)
    if entry.latency_ms is None:
        entry = msgspec.structs.replace(entry, latency_ms=glance_ms(format.workload(run)))
    log(
        f"{format.name}: the route '{entry.route}' matched on {entry.probes} probes. "
        f"The largest error is {entry.max_abs_error:.3g}."
    )
    caveats = [*findings.caveats, *format.caveats(entry)]
    warnings = [f"{entry.file} {caveat}" for caveat in caveats]
    graph = format.graph_to_keep(entry)
    return Made(format, entry, warnings, graph, findings.answers, winner.passed.stamp)


def _most_telling(format: Format, refusals: Mapping[str, Refusal]) -> Refusal:
    worst = min(refusals.values(), key=lambda refusal: _MOST_TELLING.index(refusal.code))
    lines = worst.lines or next((each.lines for each in refusals.values() if each.lines), "")
    message = f"No route gave a correct {format.file}. {worst.message}"
    script = refusals.get("script")
    if worst.code == "size_dependent_branch" and script and script.code == "conversion_failed":
        message += " A model that torch.jit.script compiles keeps both sides of the branch."
    inputs = [each for refusal in refusals.values() for each in refusal.inputs]
    wrong_at = min(
        (each.wrong_at for each in refusals.values() if each.wrong_at), key=len, default=()
    )
    return Refusal(worst.code, message, lines, inputs, wrong_at)
