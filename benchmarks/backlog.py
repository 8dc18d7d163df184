"""What a backlog costs: in the uploader during an outage, and before the newest export."""

from __future__ import annotations

import socket
import time
from collections.abc import Iterator

import psutil
import torch
from torch import nn

from benchmarks.bench import Bench, export, nudge
from benchmarks.models import Stack
from benchmarks.results import Row, seconds
from offramp import Client, Exporter
from offramp.upload.spool.record import in_memory

_BACKLOGS = (100, 1_000, 10_000)
_BATCH = 100


def by_backlog(bench: Bench) -> Iterator[Row]:
    model, costs, submitted = nn.Linear(4, 4), {}, 0
    with socket.socket() as closed:  # Bound and not listening, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        exporter = Exporter(
            f"127.0.0.1:{closed.getsockname()[1]}",
            run=bench.new_run(),
            monitor="loss",
            keep_best=3,
            spool_dir=bench.folder / "backlog",
        )

        def spool_a_batch() -> None:
            nonlocal submitted
            for step in range(submitted, submitted := submitted + _BATCH):
                job = exporter.submit(model, step=step, metrics={"loss": step % 97}, formats=())
            while job.id in in_memory:
                time.sleep(0.01)

        for backlog in _BACKLOGS:
            while submitted < backlog:
                spool_a_batch()
            before, batches = _uploader_seconds(), bench.repeats
            for _ in range(batches):
                spool_a_batch()
            costs[backlog] = [(_uploader_seconds() - before) / (batches * _BATCH)]
        exporter.close(patience=0)
    smallest, *larger = _BACKLOGS
    for backlog in larger:
        what = f"Uploader's CPU for a snapshot, {backlog:,} waiting"
        yield Row(what, costs[backlog], f"{smallest} waiting", costs[smallest], 1.5)


def newest_of_many(bench: Bench) -> Iterator[Row]:
    model, example = Stack(tensors=20, width=256), torch.randn(2, 256)
    alone, newest = [], []
    for _ in range(bench.repeats):
        with Exporter(run=bench.new_run()) as exporter:
            alone += [export(exporter, model, example).turnaround for _ in range(4)][1:]
            for _ in range(_BATCH):
                nudge(model)
                job = exporter.submit(model, example)
            newest.append(seconds(job.wait))
        for waiting in Client().jobs(exporter.run):
            waiting.cancel()
    yield Row(f"The newest of {_BATCH} quick submits", newest, "one export", alone, 10)


def _uploader_seconds() -> float:
    children = psutil.Process().children()
    (uploader,) = (child for child in children if "offramp.upload.uploader" in child.cmdline())
    times = uploader.cpu_times()
    return float(times.user + times.system)
