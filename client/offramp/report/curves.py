"""The curves of a run's metrics and scores."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

from offramp.remote.status import RunStatus
from offramp.report.chart import Point, legend, line_chart, spell
from offramp.report.markup import Content, tag

_MOST_CHARTS = 4


class Logged(Protocol):
    """What a curve needs of a job."""

    @property
    def id(self) -> str: ...
    @property
    def step(self) -> int | None: ...
    @property
    def launch(self) -> str: ...
    @property
    def state(self) -> str: ...
    @property
    def diverged(self) -> bool: ...
    @property
    def metrics(self) -> Mapping[str, float]: ...
    @property
    def scores(self) -> Mapping[str, Mapping[str, float | str]]: ...


L = TypeVar("L", bound=Logged)


def positions(jobs: Sequence[L]) -> tuple[str, list[tuple[int, L]]]:
    """The axis, and the jobs that have a place on it, still in order of submission."""
    stepped = [(job.step, job) for job in jobs if job.step is not None]
    if 2 * len(stepped) >= len(jobs):
        return "step", stepped
    return "submission", list(enumerate(jobs, 1))


def title(job: Logged) -> str:
    return f"job {job.id}" if job.step is None else f"step {job.step}"


def curves(run: RunStatus, jobs: Sequence[L], pages: str = "") -> Iterator[Content]:
    """A job's id after `pages` is the address of its page, if it has one."""
    axis, placed = positions(jobs)
    launches = _launches(placed)

    def point(at: int, job: L, value: float | str, *, is_monitored: bool = False) -> Point:
        fault = "failed" if job.state.lower() == "failed" else "diverged" * job.diverged
        is_best = is_monitored and job.id == run.aliases.get("best")
        name = f"{title(job)} ({fault})" if fault else title(job)
        label = f"best: {spell(float(value))}" if is_best else ""
        return Point(at, float(value), name, label, pages and pages + job.id, bool(fault))

    logged = dict.fromkeys(name for job in jobs for name in job.metrics)
    for name in [run.monitor] if run.monitor else list(logged)[:_MOST_CHARTS]:
        lines = {
            f"launch {number}" if launches[1:] else name: [
                point(at, job, job.metrics[name], is_monitored=True)
                for at, job in own
                if name in job.metrics
            ]
            for number, own in enumerate(launches, 1)
        }
        yield _chart(name, lines, axis)

    scores: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for number, own in enumerate(launches, 1):
        for at, job in own:
            for format, values in job.scores.items():
                line = f"{format}, launch {number}" if launches[1:] else format
                for name, value in values.items():
                    scores[name][line].append(point(at, job, value))
    for name in list(scores)[:_MOST_CHARTS]:
        yield _chart(f"{name} on the held-out set", scores[name], axis)
    if (logged or scores) and (count := len(jobs) - len(placed)):
        yield tag("p", f"{count:,} without a step are not drawn.", class_="quiet")


def _launches(placed: Iterable[tuple[int, L]]) -> list[list[tuple[int, L]]]:
    """Where a job names no launch, one ends when the step falls back."""
    found: dict[str | int, list[tuple[int, L]]] = defaultdict(list)
    falls, last = 0, -math.inf
    for at, job in placed:
        if not job.launch:
            falls, last = falls + (at < last), at
        found[job.launch or falls].append((at, job))
    launches: list[list[tuple[int, L]]] = []
    for own in (sorted(each, key=lambda pair: pair[0]) for each in found.values()):
        if launches and launches[-1][-1][0] < own[0][0]:  # It goes on where that one ended.
            launches[-1] += own
        else:
            launches.append(own)
    return launches


def _chart(heading: str, lines: Mapping[str, Sequence[Point]], axis: str) -> Content:
    lines = {name: line for name, line in lines.items() if line}
    if not any(point.is_finite for line in lines.values() for point in line):
        return [tag("h2", heading), tag("p", "No finite values.")]
    has_faults = any(p.is_bad or not p.is_finite for line in lines.values() for p in line)
    note = "A red ring is a job that failed or diverged. One on top has no finite value."
    return [
        tag("h2", heading),
        legend(lines) if len(lines) > 1 else None,
        line_chart(lines, axis),
        tag("p", note, class_="quiet") if has_faults else None,
    ]
