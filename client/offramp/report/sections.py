"""The parts of a page about a run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources

from offramp.config import direction
from offramp.remote.status import STAGES, JobState, JobStatus, RunStatus
from offramp.report.chart import Point, legend, line_chart, spell
from offramp.report.curves import positions, title
from offramp.report.markup import Content, Markup, tag
from offramp_export.manifest import FormatEntry, Manifest

_SMALLEST_SHARE = 1e-6


def stylesheet() -> str:
    return resources.files(__package__).joinpath("style.css").read_text()


def counts(run: RunStatus) -> str:
    return ", ".join(f"{count:,} {state.lower()}" for state, count in run.job_counts.items())


def retention(run: RunStatus) -> str:
    end = "highest" if run.mode == "max" else "lowest"
    end = "lowest and highest" if run.mode_is_guessed else end
    kept = [f"the {run.keep_best} with the {end} {run.monitor}"] * (run.keep_best is not None)
    if not kept and run.keep_last is None:
        return "Every export is kept."
    kept += [f"the last {run.keep_last}" if (run.keep_last or 0) > 1 else "the newest"]
    return f"Of each launch's exports, {' and '.join(kept)} stay, and any with a pin or an alias."


def is_better_high(run: RunStatus, name: str) -> bool:
    return (run.mode if name == run.monitor else direction.of_name(name)) == "max"


def timeline(
    run: RunStatus,
    jobs: Sequence[JobStatus],
    link: Callable[[JobStatus], str] | None = None,
    column: str = "",
) -> Content:
    """`column` is a metric, or a score as `FORMAT/NAME`. The default is the run's own."""
    longest = max((sum(job.timings.values()) for job in jobs), default=0)
    column = column or run.monitor or ""
    format, _, score = column.partition("/")

    def row(job: JobStatus) -> list[Content]:
        aliases = [alias for alias, target in run.aliases.items() if target == job.id]
        marks = [*aliases, *["pinned"] * job.pinned, *["diverged"] * job.diverged]
        marks += ["graph reused"] * job.graph_reused
        name = tag("code", job.id, class_="name")
        value = job.metrics.get(column, job.scores.get(format, {}).get(score))
        cause = job.error if job.state is JobState.FAILED else None
        return [
            "" if job.step is None else str(job.step),
            [
                tag("a", name, href=link(job)) if link else name,
                tag(
                    "div",
                    tag("span", job.name, class_="name") if job.name else None,
                    " ",
                    [[tag("small", m, title=m), " "] for m in marks],
                ),
            ],
            [
                state(job),
                tag("div", cause.code, class_="quiet", title=cause.message) if cause else None,
            ],
            "" if value is None else spell(value),
            job.proof,
            stage_bar(job, longest),
            f"{sum(job.timings.values()):.1f} s",
        ]

    heading = tag("span", column, class_="name", title=column)
    headings = ("Step", "Job", "State", heading, "Proof", "From submit() on", "Took")
    return tag("div", legend(STAGES), _table(headings, map(row, jobs)), class_="timeline")


def state(job: JobStatus) -> Markup:
    stage = f" ({job.stage})" if job.state is JobState.RUNNING else ""
    word = "removed" if job.removed else job.state.lower()
    return tag("span", word, stage, class_=word)


def scores(job: JobStatus) -> Content:
    names = list(dict.fromkeys(name for own in job.scores.values() for name in own))
    rows = (
        [format, *(spell(own[name]) if name in own else "" for name in names)]
        for format, own in job.scores.items()
    )
    return [tag("h2", "Scores"), _table(["On the held-out set", *names], rows)] if names else None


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
    axis, placed = positions(jobs)
    series: dict[str, list[Point]] = defaultdict(list)
    worst: dict[str, tuple[float, list[Content]]] = {}
    for at, job in sorted(placed, key=lambda pair: pair[0]):
        for name, result in manifests.get(job.id, Manifest()).formats.items():
            share = result.tolerance_used
            if share is None or result.file is None:
                continue
            error = f"{result.max_abs_error or 0:.3g}"
            height = math.log10(max(share, _SMALLEST_SHARE))
            series[name].append(Point(at, height, f"{name}, {title(job)}, error {error}"))
            if share >= worst.get(name, (0.0, []))[0]:
                cells = [name, f"{share:.2%}", error, str(result.probes), result.route, title(job)]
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
        legend(series),
        line_chart(series, axis, limit=0),
        _table(headings, (cells for _, cells in worst.values())),
    ]


def closeness(entry: FormatEntry) -> str:
    if entry.kl_divergence is None:
        return ""
    return f"KL {entry.kl_divergence:.2g}, {entry.same_top_token:.0%} the same"


def problems(jobs: Sequence[JobStatus]) -> Content:
    failures = [
        [tag("h3", f"{title(job)}: {job.error.code}, in {job.stage}"), tag("pre", str(job.error))]
        for job in jobs
        if job.state is JobState.FAILED and job.error is not None
    ]
    warnings = dict.fromkeys(warning for job in jobs for warning in job.warnings)
    return [
        tag("h2", "Failures"),
        failures or tag("p", "None.", class_="quiet"),
        [tag("h2", "Warnings"), [tag("pre", text) for text in warnings]] if warnings else None,
    ]


def _table(headings: Iterable[Content], rows: Iterable[Iterable[Content]]) -> Markup:
    head = tag("tr", (tag("th", heading) for heading in headings))
    return tag("table", head, (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
