"""What a job has done so far: its stage, timings, warnings and findings."""

from __future__ import annotations

import io
import logging
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from offramp_export.workspace import STAGES, Failure, Proof, Report, Workspace


class Journal:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.details: dict[str, Any] = {"formats": {}}
        self.artifacts: list[str] = []
        self.proof: Proof = "rebuild"
        self.graph_keys: list[str] = []
        """Of the graphs that the run is to keep."""
        self.reused: list[bool] = []
        """For each format whose graph a run keeps, whether this job took an earlier one."""
        self.turn = 0
        self.labels: dict[str, str] = {}
        """For the metadata of the files that have any."""
        self._warnings: list[str] = []
        self._before_attempts: list[str] | None = None
        self._timings: dict[str, float] = {}
        self._log: TextIO | None = None
        self._stage = ""
        self._since = time.perf_counter()

    def enter(self, stage: str) -> None:
        """Begin a stage. Stages alternate as routes are tried, and their times add up."""
        now = time.perf_counter()
        if self._stage:
            self._timings[self._stage] = self._timings.get(self._stage, 0) + now - self._since
        if stage != self._stage:
            # Truncating would wait for the disk, which may have gigabytes of weights before it.
            self.workspace.stage.touch()
            with self.workspace.stage.open("r+") as file:
                file.write(stage.ljust(max(map(len, STAGES))))
        self._stage, self._since = stage, now

    @contextmanager
    def interlude(self, stage: str) -> Iterator[None]:
        before = self._stage
        self.enter(stage)
        yield
        self.enter(before)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Keep all but the journal's own lines out of the log. Exporters print whole graphs."""
        before = self._log, logging.root.manager.disable
        self._log = self._log or sys.stdout
        logging.disable()
        try:
            with redirect_stdout(io.StringIO()) as unread, redirect_stderr(unread):
                yield
        finally:
            self._log = before[0]
            logging.disable(before[1])

    def log(self, message: str) -> None:
        print(message, file=self._log, flush=True)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.append(message)
            self.log(f"Warning: {message}")

    def start_over(self) -> None:
        """Forget what the previous attempt at a conversion found and wrote, if there was one."""
        if self._before_attempts is None:
            self._before_attempts = list(self._warnings)
        self._warnings = list(self._before_attempts)
        self.details["formats"], self.artifacts = {}, []
        self.reused, self.graph_keys = [], []
        self.workspace.interim_report.unlink(missing_ok=True)
        for path in self.workspace.output.iterdir():
            if self.workspace.is_for_artifacts(path.name):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def report(self, failure: Failure | None = None) -> Report:
        self.enter(self._stage)
        return Report(
            failure=failure,
            stage=self._stage if failure else "",
            artifacts=() if failure else tuple(self.artifacts),
            warnings=tuple(self._warnings),
            timings=self._timings,
            graph_reused=bool(self.reused) and all(self.reused),
            proof=None if failure else self.proof,
            graph_keys=tuple(self.graph_keys),
            details=self.details,
        )
