"""Shows how far a long transfer has come: as a bar on a terminal, and else as a line at times."""

from __future__ import annotations

import sys
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from rich.progress import Progress

_BAR_AFTER_SECONDS = 1.0
_FRAME_SECONDS = 0.2
_LINE_SECONDS = 15.0


class Meter:
    """A short transfer shows nothing. Any thread may advance it.

    Programs put all kinds of things in the place of the standard error, so this never raises.
    """

    def __init__(self, what: str, total: int) -> None:
        self.done = 0
        self._what, self._total = what, total
        self._began = time.monotonic()
        self._due = self._began + _BAR_AFTER_SECONDS
        self._bar: Progress | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            with suppress(Exception):
                self._bar.stop()

    def advance(self, count: int) -> None:
        with self._lock, suppress(Exception):
            self.done += count
            if count and (now := time.monotonic()) >= self._due:
                self._show(now)

    def _show(self, now: float) -> None:
        if sys.stderr.isatty():
            self._due = now + _FRAME_SECONDS
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=self.done, refresh=True)
        elif now >= self._began + _LINE_SECONDS:
            self._due = now + _LINE_SECONDS
            share = f"{self.done / 1e6:,.0f} of {self._total / 1e6:,.0f} MB"
            print(f"Offramp: {self._what}, {share}", file=sys.stderr)

    def _start_bar(self) -> Progress:
        from rich import console, progress

        bar = progress.Progress(
            progress.TextColumn(f"Offramp: {self._what}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,  # At its exit, Python starts no thread.
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("", total=self._total, completed=self.done)
        bar.start()
        return bar
