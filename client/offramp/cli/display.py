"""Statuses as tables and as JSON. Whatever users wrote is shown as text, and never obeyed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

import click
import msgspec
from rich import filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from offramp.remote.status import JobState, JobStatus

_COLOURS = {
    JobState.SUCCEEDED: "green",
    JobState.FAILED: "bold red",
    JobState.RUNNING: "cyan",
    JobState.CANCELLED: "yellow",
    JobState.SKIPPED: "yellow",
}
_PROOFS = {
    "trainer": "trainer (the files match outputs that the trainer computed with these weights)",
    "rebuild": "rebuild (the files match the worker's copy of the model)",
}
_METRICS_IN_A_ROW = 3


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 10_000  # A script would rather have long lines than broken ones.
    return made


def plain(text: str, *, lines: bool = False) -> str:
    """With control characters spelled out, since a terminal would act on them."""
    kept = "\n\t" if lines else ""
    return "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def json_line(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def print_json(value: Any) -> None:
    click.echo(msgspec.json.format(json_line(value)))


def show(status: JobStatus, *, as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    rows: dict[str, Text | str] = {
        "job": status.id,
        "run": status.run,
        "name": status.name,
        "step": "" if status.step is None else str(status.step),
        "state": state(status),
        "proof": _PROOFS.get(status.proof or "", ""),
        "marks": marks(status),
        "metrics": metrics(status.metrics),
        "submitted": moment(status.submitted_at),
        "timings": ", ".join(f"{stage} {s:.2f} s" for stage, s in status.timings.items()),
        "uploaded": filesize.decimal(status.uploaded_bytes) if status.uploaded_bytes else "",
        "graph": "reused" if status.graph_reused else "",
        "location": status.location,
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim")
    grid.add_column(overflow="fold")
    for label, value in rows.items():
        if value:
            grid.add_row(label, _cell(value))
    for index, (name, artifact) in enumerate(status.artifacts.items()):
        line = f"{name}  {filesize.decimal(artifact.size)}  sha256:{artifact.sha256[:12]}"
        grid.add_row("" if index else "artifacts", _cell(line))
    for index, (format, own) in enumerate(status.scores.items()):
        grid.add_row("" if index else "scores", _cell(f"{format}  {metrics(own)}"))
    if decision := status.decision:
        outcome = f"{'took' if decision.moved else 'did not take'} @{decision.alias}"
        grid.add_row("promotion", _cell(f"It {outcome}: {decision.reason}"))
    for warning in status.warnings:
        grid.add_row("warning", Text(plain(warning, lines=True)))
    if status.error is not None:
        grid.add_row("cause", Text(plain(f"{status.error.code}: {status.error}", lines=True)))
    console().print(grid)


def jobs_table(statuses: Sequence[JobStatus], *, with_run: bool) -> Table:
    return table(
        {
            "job": status.id,
            "run": status.run if with_run else "",
            "step": "" if status.step is None else str(status.step),
            "name": status.name,
            "state": state(status),
            "proof": status.proof or "",
            "metrics": metrics(status.metrics, _METRICS_IN_A_ROW),
            "scores": "; ".join(f"{name} {metrics(own, 1)}" for name, own in status.scores.items()),
            "took": f"{sum(status.timings.values()):.1f} s" if status.finished_at else "",
            "marks": marks(status),
        }
        for status in statuses
    )


def table(rows: Iterable[Mapping[str, Text | str]]) -> Table:
    """Columns that are empty in every row are left out. The first is never cut: it gets copied."""
    rows = list(rows)
    columns = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    made = Table(box=None, pad_edge=False, header_style="dim")
    for index, name in enumerate(columns):
        made.add_column(name.upper(), no_wrap=index == 0, overflow="fold")
    for row in rows:
        made.add_row(*(_cell(row[name]) for name in columns))
    return made


def state(status: JobStatus) -> Text:
    detail = status.stage if status.state is JobState.RUNNING else ""
    if status.state is JobState.FAILED and status.error is not None:
        detail = status.error.code
    label = f"{status.state} ({plain(detail)})" if detail else status.state.value
    return Text(label, style=_COLOURS.get(status.state, ""))


def metrics(values: Mapping[str, float], most: int | None = None) -> str:
    shown = [f"{name}={value:.6g}" for name, value in values.items()][:most]
    return " ".join(shown) + (f" +{len(values) - len(shown)}" if len(shown) < len(values) else "")


def marks(status: JobStatus) -> str:
    words = [f"@{alias}" for alias in status.aliases]
    words += [f"previous@{alias}" for alias in status.previous_aliases]
    words += ["pinned"] * status.pinned + ["diverged"] * status.diverged
    return " ".join(
        words + ([f"kept until {moment(status.kept_until)}"] if status.kept_until else [])
    )


def moment(time: datetime | None) -> str:
    return time.astimezone().strftime("%Y-%m-%d %H:%M:%S") if time else ""


def _cell(value: Text | str) -> Text:
    return value if isinstance(value, Text) else Text(plain(value))
