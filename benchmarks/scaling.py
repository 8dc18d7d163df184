"""Whether cost grows faster than the work: each size is set beside the smallest, for each unit."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from functools import partial

import torch

from benchmarks import bare_stream
from benchmarks.bench import Bench, export, settle, stages
from benchmarks.models import Stack
from benchmarks.results import Row, seconds
from offramp import Client, Exporter
from offramp_export.runtimes.onnxruntime import open_session

_LARGEST_WIDTH = 2345
_PROBES = 7


def by_bytes(bench: Bench) -> Iterator[Row]:
    sizes = {"22 MB": (200, 234, 1), "220 MB": (200, 741, 10), "2.2 GB": (200, _LARGEST_WIDTH, 100)}
    for row in _compare(bench, sizes):
        yield row
    source = bench.folder / "source"
    with source.open("wb") as file:
        file.writelines([os.urandom(22_000_000)] * 100)
    streams: list[float] = []
    synced: list[float] = []
    with bare_stream.receiver(bench.folder / "bare") as send:
        for _ in range(bench.repeats):
            for method, series in (("write", streams), ("write_and_sync", synced)):
                settle()
                series.append(seconds(partial(send, source, method)))
                (bench.folder / "bare").unlink()
    yield Row(row.what, row.ours, "bare stream", streams, 2.5)
    yield Row(row.what, row.ours, "bare stream, then fsync", synced)
    yield _unpacked(bench)


def _unpacked(bench: Bench) -> Row:
    """What a later job saves on the largest model by not having onnxruntime pack its weights."""
    job = Client().jobs()[-1]
    path = job.download(bench.folder / "largest") / "model.onnx"

    def validate(*, packed: bool) -> float:
        settle()
        began, run = time.perf_counter(), open_session(path, lean=not packed)
        for _ in range(_PROBES):
            run((torch.randn(2, _LARGEST_WIDTH),))
        return time.perf_counter() - began

    turns = [(validate(packed=False), validate(packed=True)) for _ in range(bench.repeats)]
    ours, theirs = zip(*turns, strict=True)
    return Row(f"2.2 GB: loading and {_PROBES} calls", ours, "with packing", theirs, 1)


def by_tensors(bench: Bench) -> Iterator[Row]:
    counts = {f"{count:,} tensors": (count, 8, count // 200) for count in (200, 2_000, 20_000)}
    return _compare(bench, counts)


def _compare(bench: Bench, sizes: Mapping[str, tuple[int, int, int]]) -> Iterator[Row]:
    """Each size is a count of tensors, their width, and how many times the first size that is."""
    smallest: dict[str, list[float]] = {}
    for label, (tensors, width, factor) in sizes.items():
        model, x = Stack(tensors, width), torch.randn(2, width)
        with Exporter(run=bench.new_run(), keep_last=1) as exporter:
            first, _, *later = (
                export(exporter, model, x, formats=["onnx"]) for _ in range(2 + bench.repeats)
            )
        measured = {
            "submit()": [one.stall for one in later],
            "first export": [first.turnaround],
            "later export": [one.turnaround for one in later],
        }
        print(f"{label}, a later export: {stages(later)}", file=sys.stderr)
        smallest = smallest or measured
        for what, values in measured.items() if factor > 1 else ():
            scaled = [value * factor for value in smallest[what]]
            yield Row(f"{label}: {what}", values, f"{factor} x {next(iter(sizes))}", scaled, 1)
