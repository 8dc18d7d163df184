"""A run's report: one HTML page that needs nothing else, and has no script."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources

from offramp.cli.report.chart import Point, line_chart
from offramp.cli.report.markup import Content, Markup, render, tag
from offramp.remote.manifest import Manifest
from offramp.remote.status import STAGES, JobState, JobStatus, RunStatus

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_MOST_CHARTS = 4
_SMALLEST_SHARE = 1e-6


def page(run: RunStatus, history: Sequence[JobStatus], manifests: Mapping[str, Manifest]) -> str:
    """Jobs that retention removed are only points on the metrics' curves."""
    jobs = [job for job in history if not job.removed]
    style = Markup(resources.files(__package__).joinpath("style.css").read_text())
    counts = ", ".join(f"{count} {state.lower()}" for state, count in run.job_counts.items())
    if removed := len(history) - len(jobs):
        counts += f", {removed} more since removed"
    body = [
        tag("h1", run.name),
        tag("p", counts, class_="quiet"),
        _metrics(run, history),
        _timeline(run, jobs),
        _validation(jobs, manifests),
        _problems(jobs),
    ]
    head = tag("head", _HEAD, tag("title", f"{run.name} - Offramp"), tag("style", style))
    return "<!doctype html>" + render(tag("html", head, tag("body", body), lang="en"))


def _positions(jobs: Sequence[JobStatus]) -> tuple[str, list[tuple[int, JobStatus]]]:
    stepped = [(job.step, job) for job in jobs if job.step is not None]
    if len(stepped) == len(jobs):
        return "step", sorted(stepped, key=lambda pair: pair[0])
    return "submission", list(enumerate(jobs, 1))


def _metrics(run: RunStatus, jobs: Sequence[JobStatus]) -> Iterator[Content]:
    axis, placed = _positions(jobs)
    logged = dict.fromkeys(name for job in jobs for name in job.metrics)
    for name in [run.monitor] if run.monitor else list(logged)[:_MOST_CHARTS]:
        values = [(at, job, job.metrics.get(name, math.nan)) for at, job in placed]
        points = [
            Point(at, value, f"{_title(job)}: {value:.6g}", _best_label(run, job, value))
            for at, job, value in values
            if abs(value) < 1e300
        ]
        yield tag("h2", name)
        yield line_chart({name: points}, axis) if points else tag("p", "No finite values.")


def _best_label(run: RunStatus, job: JobStatus, value: float) -> str:
    return f"best: {value:.4g}" if job.id == run.aliases.get("best") else ""


def _timeline(run: RunStatus, jobs: Sequence[JobStatus]) -> Content:
    longest = max(sum(job.timings.values()) for job in jobs) or 1

    def row(job: JobStatus) -> list[Content]:
        bars = [
            tag(
                "span",
                class_=f"colour-{index}",
                style=f"width:{100 * job.timings[stage] / longest:.2f}%",
                title=f"{stage}: {job.timings[stage]:.2f} s",
            )
            for index, stage in enumerate(STAGES)
            if stage in job.timings
        ]
        aliases = [alias for alias, target in run.aliases.items() if target == job.id]
        marks = [*aliases, *["pinned"] * job.pinned, *["graph reused"] * job.graph_reused]
        return [
            "" if job.step is None else str(job.step),
            [tag("code", job.id), tag("div", job.name), [tag("small", mark) for mark in marks]],
            tag("span", job.state, class_=job.state.lower()),
            job.proof,
            tag("div", bars, class_="bar"),
            f"{sum(job.timings.values()):.1f} s",
        ]

    headings = ("Step", "Job", "State", "Proof", "From submit() on", "Took")
    return [tag("h2", "Stages"), _legend(STAGES), _table(headings, map(row, jobs))]


def _validation(jobs: Sequence[JobStatus], manifests: Mapping[str, Manifest]) -> Content:
    axis, placed = _positions(jobs)
    series: dict[str, list[Point]] = defaultdict(list)
    worst: dict[str, tuple[float, list[Content]]] = {}
    for at, job in placed:
        for name, result in manifests[job.id].formats.items():
            share = result.tolerance_used
            if share is None or result.file is None:
                continue
            error = f"{result.max_abs_error or 0:.3g}"
            height = math.log10(max(share, _SMALLEST_SHARE))
            series[name].append(Point(at, height, f"{name}, {_title(job)}: error {error}"))
            if share >= worst.get(name, (0.0, []))[0]:
                cells = [name, f"{share:.2%}", error, str(result.probes), result.route, _title(job)]
                worst[name] = share, list(cells)
    if not series:
        return None
    headings = ("Format", "Most of its tolerance used", "Error", "Probes", "Route", "In")
    note = (
        "Each file's worst error against PyTorch, as a share of what is allowed. Shares under "
        f"{_SMALLEST_SHARE:g} are drawn at that value."
    )
    return [
        tag("h2", "Validation"),
        tag("p", note, class_="quiet"),
        _legend(series),
        line_chart(series, axis, limit=0),
        _table(headings, (cells for _, cells in worst.values())),
    ]


def _problems(jobs: Sequence[JobStatus]) -> Content:
    failures = [
        [tag("h3", f"{_title(job)}: {job.error.code}, in {job.stage}"), tag("pre", str(job.error))]
        for job in jobs
        if job.state is JobState.FAILED and job.error is not None
    ]
    warnings = dict.fromkeys(warning for job in jobs for warning in job.warnings)
    return [
        tag("h2", "Failures"),
        failures or tag("p", "None.", class_="quiet"),
        [tag("h2", "Warnings"), [tag("pre", text) for text in warnings]] if warnings else None,
    ]


def _title(job: JobStatus) -> str:
    return f"job {job.id}" if job.step is None else f"step {job.step}"


def _legend(names: Iterable[str]) -> Markup:
    items = (tag("span", tag("i", class_=f"colour-{i}"), name) for i, name in enumerate(names))
    return tag("p", items, class_="legend")


def _table(headings: Iterable[str], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
