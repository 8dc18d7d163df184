"""How a status call's time depends on the count of stored jobs, and what uploads cost in memory.

    python benchmarks/status_at_scale.py

Each measurement starts its own `offramp serve` on loopback, with SQLite and a folder. The figures
are in docs/reference/operations.md.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import multiprocessing
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import click
import grpc

from offramp.v1 import export_pb2 as pb
from offramp.v1.export_pb2_grpc import ExportServiceStub
from offramp_service.backend import open_backend
from offramp_service.base.settings import Settings
from offramp_service.db import records, schema
from offramp_service.db.model import Digest, Job, Policy, Spec, State
from offramp_service.runs import ranking

MIB = 2**20
CHUNK_BYTES = 8 * MIB
STREAMS = 4
FEW = 100
RUNS = 10
ROUNDS = 5
POLL_SECONDS = 0.25
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


@dataclass(frozen=True)
class Server:
    address: str
    token: str
    pid: int

    @property
    def metadata(self) -> tuple[tuple[str, str]]:
        return (("authorization", f"Bearer {self.token}"),)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


@contextmanager
def serve(jobs: int) -> Iterator[Server]:
    """A server that already holds so many successful jobs."""
    with tempfile.TemporaryDirectory(prefix="offramp-bench-") as folder:
        store_jobs(Path(folder), jobs)
        token = secrets.token_hex(16)
        flags = ["--listen=127.0.0.1:0", f"--data-dir={folder}", "--no-warm-start"]
        with subprocess.Popen(
            [sys.executable, "-m", "offramp", "serve", *flags, "--log-format=json"],
            env=os.environ | {"OFFRAMP_TOKEN": token},
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                ready = next(line for line in process.stderr or () if '"listening"' in line)
                yield Server(json.loads(ready)["address"], token, process.pid)
            finally:
                process.terminate()
                process.communicate()


def job_id(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()[:20]


def store_jobs(folder: Path, count: int) -> None:
    """Write the rows of finished jobs, which is far quicker than running them."""
    names = ("weights.safetensors", "model.onnx", "model.pt", "manifest.json")
    jobs = [
        Job(
            id=job_id(step),
            spec=Spec(f"run-{step % RUNS}", "", step, {"loss": 1 / (step + 1)}, Policy("loss")),
            owner="benchmark",
            submit_micros=step,
            create_time=0,
            state=State.SUCCEEDED,
            stage="",
            timings=dict.fromkeys(("upload", "queue", "rebuild", "convert", "validate"), 1.0),
            holds_snapshot=False,
            prefix=f"runs/run-{step % RUNS}/{job_id(step)}.1/",
            artifacts=dict.fromkeys(names, Digest("0" * 64, MIB)),
        )
        for step in range(count)
    ]
    with open_backend(Settings(data_dir=folder)) as backend, backend.database.write() as tx:
        tx.execute(schema.jobs.insert(), [records.row(job) for job in jobs])
        for job in jobs[-RUNS:]:
            ranking.rank(tx, job)
            ranking.update_pointers(tx, job.run)


def upload(server: Server, chunks: int, seconds: float) -> int:
    """Send new chunks as a trainer does, until the count or the time is up. Returns the bytes."""
    deadline = time.monotonic() + seconds
    block = os.urandom(MIB)
    blocks = CHUNK_BYTES // MIB
    common = hashlib.sha256(block * (blocks - 1))

    def put(_: int) -> int:
        if time.monotonic() > deadline:
            return 0
        last, sha256 = os.urandom(16) + block[16:], common.copy()
        sha256.update(last)
        messages = [pb.PutChunkRequest(data=data) for data in (*[block] * (blocks - 1), last)]
        messages[0].digest.CopyFrom(pb.Digest(sha256=sha256.hexdigest(), size=CHUNK_BYTES))
        stub.PutChunk(iter(messages), metadata=server.metadata, timeout=300)
        return CHUNK_BYTES

    with (
        grpc.insecure_channel(server.address, OPTIONS) as channel,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        stub = ExportServiceStub(channel)
        return sum(pool.map(put, range(chunks)))


async def poll(server: Server, jobs: int, seconds: float) -> list[float]:
    """One client with a connection of its own. Returns how long each call took."""
    deadline = time.monotonic() + seconds
    times = []
    async with grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
        stub = ExportServiceStub(channel)
        await channel.channel_ready()
        while time.monotonic() < deadline:
            await asyncio.sleep(random.uniform(0, 2 * POLL_SECONDS))
            number = random.randrange(jobs)
            pointers = [f"run-{number % RUNS}@{name}" for name in ("best", "latest")]
            request = pb.GetJobRequest(job=random.choice([job_id(number)] * 8 + pointers))
            began = time.perf_counter()
            await stub.GetJob(request, metadata=server.metadata, timeout=60)
            times.append(time.perf_counter() - began)
    return times


def poll_all(server: Server, jobs: int, pollers: int, seconds: float) -> list[float]:
    async def gather() -> list[list[float]]:
        return await asyncio.gather(*(poll(server, jobs, seconds) for _ in range(pollers)))

    return [each for times in asyncio.run(gather()) for each in times]


def clients(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def measure_status(jobs: int, pollers: int, seconds: float) -> None:
    """The two servers take turns, so that a change in the machine's load hits both."""
    with serve(FEW) as small, serve(jobs) as large, clients(2) as pool:
        turns = [(small, FEW), (large, jobs)]
        times: dict[Server, list[float]] = {small: [], large: []}
        sent = dict.fromkeys(times, 0)
        span = seconds / ROUNDS
        for server, count in turns * ROUNDS:
            sending = pool.submit(upload, server, int(span * 200), span)
            times[server] += pool.submit(poll_all, server, count, pollers, span).result()
            sent[server] += sending.result()
    for server, count in turns:
        percentiles = statistics.quantiles(times[server], n=100)
        click.echo(
            f"{count:>9,} jobs: {len(times[server]):,} calls, median {percentiles[49] * 1e3:.1f} "
            f"ms, 99th percentile {percentiles[98] * 1e3:.1f} ms, beside an upload of "
            f"{sent[server] / seconds / 1e6:.0f} MB/s"
        )
    ratio = statistics.median(times[large]) / statistics.median(times[small])
    click.echo(f"Ratio of the medians: {ratio:.2f} (target: at most 3)")


def measure_memory(gigabytes: float, uploaders: int) -> None:
    chunks = -int(-gigabytes * 1e9 // (uploaders * CHUNK_BYTES))
    with serve(RUNS) as server, clients(uploaders) as pool:
        idle = server.peak_megabytes()
        uploads = [pool.submit(upload, server, chunks, 600) for _ in range(uploaders)]
        sent = sum(each.result() for each in uploads)
        click.echo(
            f"Peak memory of the API: {idle:.0f} MB at its start, {server.peak_megabytes():.0f} MB "
            f"after {sent / 1e9:.1f} GB from {uploaders} clients (target: under 300 MB)"
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--jobs", default=100_000, help="Stored jobs, to compare with 100.")
@click.option("--pollers", default=100, help="Clients that ask for a status four times a second.")
@click.option("--seconds", default=10.0, help="How long they do so.")
@click.option("--gigabytes", default=4.0, help="What the API receives while its memory is watched.")
@click.option("--uploaders", default=8, help="Clients that share that upload.")
def main(jobs: int, pollers: int, seconds: float, gigabytes: float, uploaders: int) -> None:
    # The servers must not find the user's own database or bucket.
    for name in [name for name in os.environ if name.startswith("OFFRAMP_")]:
        del os.environ[name]
    measure_status(jobs, pollers, seconds)
    measure_memory(gigabytes, uploaders)


if __name__ == "__main__":
    main()
