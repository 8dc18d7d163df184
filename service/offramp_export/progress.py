"""What an export tells of itself while it runs: its stage, its findings so far, and its log."""

from __future__ import annotations

import io
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import TextIO

from offramp_export.manifest import Manifest

_unmuted: ContextVar[TextIO | None] = ContextVar("unmuted", default=None)


class Progress:
    """A caller that must outlive a crash of the export overrides these to write them down."""

    def __init__(self) -> None:
        self.stage = ""
        self.manifest = Manifest()
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = time.perf_counter()

    def enter(self, stage: str) -> None:
        """Begin a stage. Stages alternate as routes are tried, and their times add up."""
        now = time.perf_counter()
        self._seconds[self.stage] += now - self._since
        self.stage, self._since = stage, now

    def reached(self, manifest: Manifest) -> None:
        """Once it has artifacts, it is an export that could be published as it is."""
        self.manifest = manifest

    @contextmanager
    def interlude(self, stage: str) -> Iterator[None]:
        before = self.stage
        self.enter(stage)
        yield
        self.enter(before)

    def timings(self) -> dict[str, float]:
        self.enter(self.stage)
        return {stage: seconds for stage, seconds in self._seconds.items() if stage}


def log(message: str) -> None:
    print(message, file=_unmuted.get(), flush=True)


@contextmanager
def muted() -> Iterator[None]:
    """Keep all but the lines of `log` out of the log. Exporters print whole graphs."""
    token, level = _unmuted.set(_unmuted.get() or sys.stdout), logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()) as unread, redirect_stderr(unread):
            yield
    finally:
        _unmuted.reset(token)
        logging.disable(level)
