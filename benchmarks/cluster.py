"""Exports a minute by the count of workers, on PostgreSQL and S3."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from benchmarks.bench import Bench, nudge
from benchmarks.models import Stack
from benchmarks.results import Row, seconds
from offramp import Exporter, Job

_JOBS = 24


def by_workers(bench: Bench) -> Iterator[Row]:
    """Each worker has one thread. The jobs are all queued before the clock starts."""
    support: Any = importlib.import_module("tests.support")
    model, x, folder = Stack(100, 128), torch.randn(8, 128), bench.folder
    costs: dict[int, list[float]] = {}
    with ExitStack() as stack:
        env = stack.enter_context(support.Minio(folder / "s3")).new_bucket()
        env |= stack.enter_context(support.Postgres()).new_database()
        api = stack.enter_context(support.Server(folder / "api", "--workers", 0, env=env))
        exporter = Exporter(api.address, token=api.token, run="cluster")
        env |= {"OFFRAMP_JOB_THREADS": 1, "OFFRAMP_WARM_START": True}

        def submit(count: int) -> list[Job]:
            jobs = []
            for _ in range(count):
                nudge(model)
                jobs.append(exporter.submit(model, x, dynamic_axes="batch"))
            exporter.close()
            return jobs

        workers = []
        for count in range(1, (os.cpu_count() or 1) + 1):
            workers.append(stack.enter_context(support.Worker(folder / f"w{count}", env=env)))
            _finish(submit(4 * count))
            for _ in range(bench.repeats):
                for worker in workers:
                    worker.freeze()
                jobs = submit(_JOBS)
                for worker in workers:
                    worker.thaw()
                costs.setdefault(count, []).append(seconds(partial(_finish, jobs)) / _JOBS)
    for count in list(costs)[1:]:
        yield Row(f"An export in a backlog, {count} workers", costs[count], "1 worker", costs[1])


def _finish(jobs: list[Job]) -> None:
    for job in jobs:
        if error := job.wait().error:
            raise SystemExit(f"An export failed: {error}")
