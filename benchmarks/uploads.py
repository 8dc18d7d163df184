"""What uploads cost: in bytes, in time, and to the training beside them."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import torch
from peft import LoraConfig, get_peft_model

from benchmarks import bare_stream, models
from benchmarks.bench import Bench, export, nudge, settle
from benchmarks.results import Row, seconds
from offramp import Client, Exporter
from offramp.config import settings
from offramp.remote.connection import Connection
from offramp.upload import delivery
from offramp.upload.spool import Spool
from offramp.upload.spool.record import CHUNK_BYTES, Record


def changed_bytes(bench: Bench) -> Iterator[Row]:
    for name in ("head", "LoRA"):
        subject = models.build("BERT-base")
        model = subject.model.requires_grad_(False)
        if name == "head":
            model.get_submodule("pooler").requires_grad_(True)
        else:
            model = get_peft_model(model, LoraConfig(r=8)).eval()
        changed = sum(p.nbytes for p in model.parameters() if p.requires_grad)
        with Exporter(run=bench.new_run(), keep_last=1) as exporter:
            exports = [export(exporter, model, **subject.options) for _ in range(2)]
        sent, allowed = exports[1].status.uploaded_bytes, 1 + 2 * CHUNK_BYTES / changed
        yield Row(
            f"BERT-base, {name} trains: sent",
            [sent / 1e6],
            "changed",
            [changed / 1e6],
            allowed,
            "MB",
        )


def rate(bench: Bench) -> Iterator[Row]:
    model, target = models.Stack(200, 2236), bench.folder / "bare"
    ours: list[float] = []
    bare: list[float] = []
    synced: list[float] = []
    with bare_stream.receiver(target) as send:
        for _ in range(bench.repeats):
            with _spooled(bench, model) as record:
                data = Spool(settings.spool_dir()).data(record.submission)
                for method, series in (("write", bare), ("write_and_sync", synced)):
                    settle()
                    series.append(seconds(partial(send, data, method)))
                    target.unlink()
                ours.append(_in_an_uploader(record))
    yield Row("Upload of 2 GB", ours, "bare stream", bare, 1 / 0.7)
    yield Row("Upload of 2 GB", ours, "bare stream, then fsync", synced)


@contextmanager
def _spooled(bench: Bench, model: torch.nn.Module) -> Iterator[Record]:
    nudge(model)
    with Exporter(run=bench.new_run(), token="wrong, so that it stays in the spool") as held:
        job = held.submit(model, formats=())
    (record,) = Spool(settings.spool_dir()).records()
    yield record
    job = Client().job(job.id)
    job.wait()
    job.delete()


def _in_an_uploader(record: Record) -> float:
    settle()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_upload, record).result()


def _upload(record: Record) -> float:
    """The uploader's own code, up to the acknowledgement."""
    entry = Spool(settings.spool_dir()).claim(record.submission)
    assert entry is not None
    return seconds(partial(delivery.send_entry, Connection(None, None), entry, lambda _: None))


def disturbance(bench: Bench) -> Iterator[Row]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        print("There is only one core, so the row on training steps is left out.", file=sys.stderr)
        return
    large, threads = models.build("BERT-base").model, torch.get_num_threads()
    small, x = models.Stack(16, 512), torch.randn(64, 512)
    optimizer = torch.optim.SGD(small.parameters(), lr=1e-3)

    def step() -> None:
        optimizer.zero_grad()
        small(x).square().mean().backward()
        optimizer.step()

    def mean_step(busy: Callable[[], bool]) -> float:
        steps = [seconds(step)]
        while busy():
            steps += [seconds(step) for _ in range(10)]
        return statistics.mean(steps)

    def mean_step_for_a_while() -> float:
        end = time.monotonic() + 1.5
        return mean_step(lambda: time.monotonic() < end)

    quiet, crowded, loaded = [], [], []
    spool = Spool(settings.spool_dir())
    with Exporter(run=bench.new_run(), keep_last=1) as exporter:
        export(exporter, large, formats=())
        torch.set_num_threads(1)
        _pin(cores[:1], cores[1:2])
        for _ in range(3 * bench.repeats):
            nudge(large)
            with _kept_busy(cores[1]):
                crowded.append(mean_step_for_a_while())
            quiet.append(mean_step_for_a_while())
            job = exporter.submit(large, formats=())
            loaded.append(mean_step(lambda: bool(spool.records())))
            job.wait()
            settle()
        _pin(cores, cores)
        torch.set_num_threads(threads)
    yield Row("Training step during an upload", loaded, "undisturbed", quiet, 1.05)
    yield Row("Training step during an upload", loaded, "other core copies memory", crowded)


@contextmanager
def _kept_busy(core: int) -> Iterator[None]:
    """Shows what any neighbour costs, through the cache and the memory bus that cores share."""
    program = "a, b = bytearray(2**26), bytearray(2**26); print(flush=True)\nwhile True: a[:] = b"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            assert process.stdout is not None
            process.stdout.readline()
            yield
        finally:
            process.kill()


def _pin(own: list[int], others: list[int]) -> None:
    """Confine this process's threads to some cores, and the uploader's and server's to others."""
    this = psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, own if process is this else others)
