"""A run's report: one HTML page that needs nothing else, and has no script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from offramp.remote.status import JobStatus, RunStatus
from offramp.report import sections
from offramp.report.curves import curves
from offramp.report.markup import Markup, render, tag
from offramp_export.manifest import Manifest

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def page(run: RunStatus, history: Sequence[JobStatus], manifests: Mapping[str, Manifest]) -> str:
    """Jobs that retention removed are only points on the metrics' curves."""
    jobs = [job for job in history if not job.removed]
    counts = sections.counts(run)
    if removed := len(history) - len(jobs):
        counts += f", {removed} more since removed"
    body = [
        tag("h1", run.name),
        tag("p", counts, class_="quiet"),
        curves(run, history),
        tag("h2", "Stages"),
        sections.timeline(run, jobs),
        sections.validation(jobs, manifests),
        sections.problems(jobs),
    ]
    style = tag("style", Markup(sections.stylesheet()))
    head = tag("head", _HEAD, tag("title", f"{run.name} - Offramp"), style)
    return "<!doctype html>" + render(tag("html", head, tag("body", body), lang="en"))
