"""The parts of a page about a run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import resources
from typing import Protocol, TypeVar

from offramp.remote.status import STAGES, JobState, JobStatus, RunStatus
from offramp.report.chart import Point, line_chart
from offramp.report.markup import Content, Markup, tag
from offramp_export.manifest import FormatEntry, Manifest

_MOST_CHARTS = 4
_SMALLEST_SHARE = 1e-6


class Logged(Protocol):
    """What a curve needs of a job."""

    @property
    def id(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def metrics(self) -> Mapping[str, float]: ...


L = TypeVar("L", bound=Logged)


def stylesheet() -> str:
    return resources.files(__package__).joinpath("style.css").read_text()


def counts(run: RunStatus) -> str:
    return ", ".join(f"{count:,} {state.lower()}" for state, count in run.job_counts.items())


def _positions(jobs: Sequence[L]) -> tuple[str, list[tuple[int, L]]]:
    stepped = [(job.step, job) for job in jobs if job.step is not None]
    if len(stepped) == len(jobs):
        return "step", sorted(stepped, key=lambda pair: pair[0])
    return "submission", list(enumerate(jobs, 1))


def curves(run: RunStatus, jobs: Sequence[Logged]) -> Iterator[Content]:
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


def _best_label(run: RunStatus, job: Logged, value: float) -> str:
    return f"best: {value:.4g}" if job.id == run.aliases.get("best") else ""


def timeline(
    run: RunStatus, jobs: Sequence[JobStatus], link: Callable[[JobStatus], str] | None = None
) -> Content:
    longest = max((sum(job.timings.values()) for job in jobs), default=0)

    def row(job: JobStatus) -> list[Content]:
        aliases = [alias for alias, target in run.aliases.items() if target == job.id]
        marks = [*aliases, *["pinned"] * job.pinned, *["graph reused"] * job.graph_reused]
        name = tag("code", job.id)
        score = job.metrics.get(run.monitor or "")
        return [
            "" if job.step is None else str(job.step),
            [
                tag("a", name, href=link(job)) if link else name,
                tag(
                    "div", tag("span", job.name), " ", [[tag("small", mark), " "] for mark in marks]
                ),
            ],
            state(job),
            "" if score is None else f"{score:.4g}",
            job.proof,
            stage_bar(job, longest),
            f"{sum(job.timings.values()):.1f} s",
        ]

    headings = ("Step", "Job", "State", run.monitor or "", "Proof", "From submit() on", "Took")
    return tag("div", _legend(STAGES), _table(headings, map(row, jobs)), class_="timeline")


def state(job: JobStatus) -> Markup:
    stage = f" ({job.stage})" if job.state is JobState.RUNNING else ""
    return tag("span", job.state.lower(), stage, class_=job.state.lower())


def stage_bar(job: JobStatus, whole: float) -> Markup:
    """`whole` is the time that the full width stands for."""
    bars = [
        tag(
            "span",
            class_=f"colour-{index}",
            style=f"width:{100 * job.timings[stage] / (whole or 1):.2f}%",
            title=f"{stage}: {job.timings[stage]:.2f} s",
        )
        for index, stage in enumerate(STAGES)
        if stage in job.timings
    ]
    return tag("div", bars, class_="bar")


def validation(jobs: Sequence[JobStatus], manifests: Mapping[str, Manifest]) -> Content:
    axis, placed = _positions(jobs)
    series: dict[str, list[Point]] = defaultdict(list)
    worst: dict[str, tuple[float, list[Content]]] = {}
    for at, job in placed:
        for name, result in manifests.get(job.id, Manifest()).formats.items():
            share = result.tolerance_used
            if share is None or result.file is None:
                continue
            error = f"{result.max_abs_error or 0:.3g}"
            height = math.log10(max(share, _SMALLEST_SHARE))
            series[name].append(Point(at, height, f"{name}, {_title(job)}: error {error}"))
            if share >= worst.get(name, (0.0, []))[0]:
                cells = [name, f"{share:.2%}", error, str(result.probes), result.route, _title(job)]
                cells.insert(3, closeness(result))
                worst[name] = share, list(cells)
    if not series:
        return None
    headings = (
        "Format",
        "Most of its tolerance used",
        "Error",
        "Next token",
        "Probes",
        "Route",
        "In",
    )
    note = (
        "Each file's worst error against PyTorch, as a share of what is allowed. Shares under "
        f"{_SMALLEST_SHARE:g} are drawn at that value."
    )
    if len(manifests) < len(jobs):
        note += f" It covers {len(manifests)} of the {len(jobs):,} jobs, spread over the run."
    return [
        tag("h2", "Validation"),
        tag("p", note, class_="quiet"),
        _legend(series),
        line_chart(series, axis, limit=0),
        _table(headings, (cells for _, cells in worst.values())),
    ]


def closeness(entry: FormatEntry) -> str:
    if entry.kl_divergence is None:
        return ""
    return f"KL {entry.kl_divergence:.2g}, {entry.same_top_token:.0%} the same"


def problems(jobs: Sequence[JobStatus]) -> Content:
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


def _title(job: Logged) -> str:
    return f"job {job.id}" if job.step is None else f"step {job.step}"


def _legend(names: Iterable[str]) -> Markup:
    items = (tag("span", tag("i", class_=f"colour-{i}"), name) for i, name in enumerate(names))
    return tag("p", items, class_="legend")


def _table(headings: Iterable[str], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
