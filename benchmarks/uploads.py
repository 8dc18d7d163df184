"""What uploads cost: in bytes, in time, and to the training beside them."""

from __future__ import annotations

import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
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
from offramp.transport import chunk_messages
from offramp.transport.allocator import keep_freed_blocks
from offramp.upload import delivery
from offramp.upload.spool import Spool
from offramp.upload.spool.record import CHUNK_BYTES, Record
from offramp.v1 import export_pb2 as pb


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
                ours.append(_in_an_uploader(record)[0])
    yield Row("Upload of 2 GB", ours, "bare stream", bare, 1 / 0.7)
    yield Row("Upload of 2 GB", ours, "bare stream, then fsync", synced)


def plumbing(bench: Bench) -> Iterator[Row]:
    """What the two modules of `offramp.transport` that exist only for speed save an uploader."""
    model, costs = models.Stack(200, 1118), defaultdict(list)
    for _ in range(2 * bench.repeats):
        for without in ("", "allocator", "chunk_messages"):
            with _spooled(bench, model) as record:
                costs[without].append(_in_an_uploader(record, without)[1])
    ours = costs.pop("")
    for without, theirs in costs.items():
        yield Row("Uploader's CPU time for 500 MB", ours, f"without {without}", theirs, 1)


def head_start(bench: Bench) -> Iterator[Row]:
    """From the start of an upload of 1 GB until the job has its snapshot assembled."""
    model = models.Stack(200, 1581)
    for link, rate in (("2 Gbit/s", 250e6), ("loopback", math.inf)):
        times = defaultdict(list)
        for _ in range(bench.repeats):
            for without in ("", "head start"):
                with _spooled(bench, model) as record:
                    upload, _ = _in_an_uploader(record, without, rate)
                    timings = Client().job(record.submission.job_id).wait().timings
                times[without].append(upload + timings["queue"] + timings["rebuild"])
        what = f"1 GB over {link}, until assembled"
        yield Row(what, times[""], "without a head start", times["head start"])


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


def _in_an_uploader(
    record: Record, without: str = "", rate: float = math.inf
) -> tuple[float, float]:
    settle()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_upload, record, without, rate).result()


def _upload(record: Record, without: str, rate: float) -> tuple[float, float]:
    """The time and the CPU time of the uploader's own code, up to the acknowledgement."""
    if without != "allocator":
        keep_freed_blocks()
    if without == "chunk_messages":
        vars(chunk_messages)["encode"] = lambda digest, data: pb.PutChunkRequest(
            digest=digest, data=data
        ).SerializeToString()
    if without == "head start":
        vars(delivery)["_ANNOUNCED_BYTES"] = math.inf
    wire = threading.Lock()
    entry = Spool(settings.spool_dir()).claim(record.submission)
    assert entry is not None
    with entry.data.open("rb") as file:

        def read(start: int, size: int) -> bytes:
            with wire:
                time.sleep(size / rate)
            return os.pread(file.fileno(), size, start)

        before = time.process_time()
        taken = seconds(
            partial(delivery.deliver, Connection(None, None), record, read, lambda _: None)
        )
        used = time.process_time() - before
    entry.remove()
    return taken, used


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
