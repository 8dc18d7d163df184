"""Runs the pipeline in a child process, and shows its progress.

Rebuilding a model installs its modules and its patches, and converting one changes torch's own
settings. None of that, and no crash of an exporter, may reach the caller's process.
"""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress

import msgspec
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from offramp_export.manifest import Failure
from offramp_export.workspace import Report, Workspace

_POLL_SECONDS = 0.1
_LOG_SHOWN = 4000


def run(workspace: Workspace) -> Report:
    # The caller's own path, so that it finds the same libraries and any factory.
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)  # noqa: PTH100
    variables = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-X", "faulthandler", "-m", "offramp_export.job"]
    log, console = workspace.root / "log", Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("Exporting: {task.description}"), TimeElapsedColumn()
    is_shown = console.is_terminal or console.is_jupyter
    with (
        log.open("wb") as file,
        Progress(*columns, console=console, transient=True, disable=not is_shown) as progress,
    ):
        task = progress.add_task("start")
        child = subprocess.Popen(
            [*command, workspace.root],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
        try:
            while child.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
                with suppress(FileNotFoundError):
                    progress.update(task, description=workspace.stage.read_text().strip())
        finally:
            child.kill()
            child.wait()
    if workspace.report.exists():
        return msgspec.json.decode(workspace.report.read_bytes(), type=Report)
    message = f"The export's process ended with the status {child.returncode}."
    if workspace.interim_report.exists():
        interim = msgspec.json.decode(workspace.interim_report.read_bytes(), type=Report)
        return interim.without_optional(message)
    return Report(Failure("crashed", message, log.read_text(errors="replace")[-_LOG_SHOWN:]))
