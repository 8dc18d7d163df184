"""A model of 1.1 billion parameters from two FSDP ranks: each stage's time, memory and disk."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import psutil
import torch
from torch import distributed, multiprocessing
from torch.distributed.fsdp import fully_shard

from benchmarks import models
from benchmarks.bench import Bench
from benchmarks.results import Row
from offramp import Client, Exporter, JobStatus

_BILLIONS = 1.1
_RANKS = 2
_FORMATS = ["onnx", "onnx-generate"]


def llama(bench: Bench) -> Iterator[Row]:
    run, jobs = bench.new_run(), multiprocessing.get_context("spawn").SimpleQueue()
    (server,) = (each for each in psutil.Process().children() if "serve" in each.cmdline())
    for step, label in enumerate(("first", "later")):
        free = shutil.disk_usage(bench.folder).free
        # The ranks end before the export does, since one machine has to hold both.
        multiprocessing.spawn(_train, (run, step, bench.folder, jobs), _RANKS)  # type: ignore[attr-defined, no-untyped-call]
        job_id, parameters = jobs.get()
        status, memory, least_free = _watch(job_id, server, bench.folder)
        if status.error:
            raise SystemExit(f"The export failed: {status.error}")
        print(f"{parameters:,} parameters, a {label} export:", file=sys.stderr)
        for stage, taken in status.timings.items():
            print(f"  {stage}: {taken:.0f} s, {memory.get(stage, 0):.1f} GB", file=sys.stderr)
        weights = [2 * parameters / 1e9]
        files = (path.stat() for path in Path(status.location).rglob("*") if path.is_file())
        stored = sum({file.st_ino: file.st_size for file in files}.values()) / 1e9
        for what, amount, target in (
            ("memory", max(memory.values()), 0.75),
            ("stored", stored, 1.05),
            ("more disk", (free - least_free) / 1e9, None),
        ):
            yield Row(f"Llama, {label}: {what}", [amount], "its weights", weights, target, "GB")


def _train(rank: int, run: str, step: int, folder: Path, jobs: SimpleQueue[object]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{step}"
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=_RANKS)
    subject = models.llama(_BILLIONS)
    model = subject.model
    for module in (*model.get_submodule("model.layers").children(), model):
        fully_shard(module)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + step / 64)
    with Exporter(run=run, keep_last=1) as exporter:
        exporter.watch(model)
        with torch.no_grad():
            model(**subject.inputs)
        job = exporter.submit(
            model, subject.inputs, step=step, dynamic_axes=subject.axes, formats=_FORMATS
        )
        exporter.close(patience=600)
    if rank == 0:
        jobs.put((job.id, sum(parameter.numel() for parameter in model.parameters())))
    distributed.barrier()
    distributed.destroy_process_group()


def _watch(
    job_id: str, server: psutil.Process, disk: Path
) -> tuple[JobStatus, dict[str, float], int]:
    """With the most memory of any process in each stage, mapped files aside, and the least room."""
    job, memory, least_free = Client().job(job_id), dict[str, float](), sys.maxsize
    while not (status := job.status()).state.is_final:
        for process in (server, *server.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                used = process.memory_info()
                own = (used.rss - used.shared) / 1e9
                memory[status.stage] = max(memory.get(status.stage, 0), own)
        least_free = min(least_free, shutil.disk_usage(disk).free)
        time.sleep(0.1)
    return status, memory, least_free
