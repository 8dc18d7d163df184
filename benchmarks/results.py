"""Measurements, and their three forms: a table, JSON and a plot."""

from __future__ import annotations

import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


@dataclass(frozen=True)
class Row:
    """Two series of the same unit. Less is better in every row, so a target is an upper bound."""

    what: str
    ours: Sequence[float]
    beside: str
    theirs: Sequence[float]
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.theirs)

    @property
    def verdict(self) -> str:
        return "" if self.target is None else "met" if self.ratio <= self.target else "MISSED"


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def print_table(rows: Sequence[Row]) -> None:
    headings = "What", "Median (range)", "Beside", "Median (range)", "Ratio", "At most", ""
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        ours, theirs = _summary(row.ours, row.unit), _summary(row.theirs, row.unit)
        target = "" if row.target is None else f"{row.target:.3g}"
        table.add_row(row.what, ours, row.beside, theirs, f"{row.ratio:.3g}", target, row.verdict)
    Console(width=240, markup=False).print(table)


def save(rows: Sequence[Row], context: Mapping[str, object], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    listed = [{**dataclasses.asdict(row), "ratio": row.ratio} for row in rows]
    (folder / "results.json").write_text(json.dumps({**context, "rows": listed}, indent=1))
    _plot(rows, folder / "results.png")


def _summary(values: Sequence[float], unit: str) -> str:
    median, scale = statistics.median(values), 1.0
    if unit == "s" and median < 1:
        unit, scale = "ms", 1000.0
    middle, low, high = (
        f"{float(f'{value * scale:.3g}'):g}" for value in (median, min(values), max(values))
    )
    return f"{middle} {unit} ({low}-{high})" if len(values) > 1 else f"{middle} {unit}"


def _plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 1 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        colour = {"met": "tab:green", "MISSED": "tab:red", "": "tab:gray"}[row.verdict]
        ratios = [value / statistics.median(row.theirs) for value in row.ours]
        axes.plot([min(ratios), max(ratios)], [place, place], color=colour)
        axes.plot(row.ratio, place, "o", color=colour)
        if row.target is not None:
            axes.plot(row.target, place, "|", color="black", markersize=12)
    axes.set_yticks(range(len(rows)), [f"{row.what} / {row.beside}" for row in rows], fontsize=8)
    axes.set(xscale="log", xlabel="Offramp / peer: median, range and target", ylim=(len(rows), -1))
    axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)
