"""What every benchmark stands on: a server of its own, and a way to export through it."""

from __future__ import annotations

import itertools
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offramp import Client, Exporter, JobState, JobStatus, ServerUnavailable


@dataclass(frozen=True)
class Export:
    stall: float
    turnaround: float
    status: JobStatus


def stages(exports: Sequence[Export]) -> str:
    """The median seconds of each."""
    timings = [one.status.timings for one in exports]
    return ", ".join(f"{s} {statistics.median(t[s] for t in timings):.2f}" for s in timings[0])


@dataclass(frozen=True)
class Bench:
    folder: Path
    repeats: int
    web_address: str
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_run(self) -> str:
        return f"run-{next(self._numbers)}"


def export(exporter: Exporter, model: nn.Module, *args: Any, **options: Any) -> Export:
    """Change every weight that trains, as an epoch would, and time its export."""
    nudge(model)
    began = time.perf_counter()
    job = exporter.submit(model, *args, **options)
    stall = time.perf_counter() - began
    status = job.wait()
    turnaround = time.perf_counter() - began
    if status.state is not JobState.SUCCEEDED:
        raise SystemExit(f"An export failed: {status.error}")
    settle()
    return Export(stall, turnaround, status)


def nudge(model: nn.Module) -> None:
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(1e-5)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def settle() -> None:
    """Let what follows one measurement (clean-up, writeback) end before the next begins."""
    time.sleep(0.3)
    os.sync()


@contextmanager
def start(folder: Path, repeats: int, *more_flags: str) -> Iterator[Bench]:
    """Clients that are made from now on use this server."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        address, web_address = (f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b))
    for name in [name for name in os.environ if name.startswith("OFFRAMP_")]:
        del os.environ[name]
    os.environ["OFFRAMP_ADDRESS"] = address
    os.environ["OFFRAMP_TOKEN"] = secrets.token_hex(16)
    os.environ["OFFRAMP_SPOOL_DIR"] = str(folder / "spool")
    flags = ["--listen", address, "--data-dir", str(folder / "data"), "--log-level", "warning"]
    flags += ["--web-listen", web_address]
    folder.mkdir(parents=True)
    with subprocess.Popen(
        [sys.executable, "-m", "offramp", "serve", *flags, *more_flags]
    ) as server:
        try:
            while server.poll() is None:
                with suppress(ServerUnavailable):
                    if Client().workers():
                        break
                time.sleep(0.2)
            else:
                raise SystemExit("The server did not start.")
            with Exporter(run="warm-up") as exporter:  # Ends once the worker has its libraries.
                export(exporter, nn.Linear(2, 2), torch.ones(1, 2))
            yield Bench(folder, repeats, web_address)
        finally:
            server.terminate()
            server.wait()
            shutil.rmtree(folder)
