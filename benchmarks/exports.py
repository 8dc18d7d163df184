"""How long an export takes, beside doing it by hand."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import nn

from benchmarks import bare_stream, models
from benchmarks.bench import Bench, Export, export, settle, stages
from benchmarks.results import Row, seconds
from offramp import Client, Exporter
from offramp_export.cache.proved import SHARES

_INFERENCES = 30


def one_model(bench: Bench, name: str) -> Iterator[Row]:
    subject = models.build(name)
    model, stock = subject.model, bench.folder / "stock.onnx"
    models.warm_up_stock_exporter(stock)
    first, later, by_default, by_hand, traced = [], [], [], [], []

    for _ in range(bench.repeats):
        by_default += _run(bench, model, **subject.options | {"formats": None})[1:]
        exports = _run(bench, model, **subject.options)
        first.append(exports[0])
        later += exports[1:]
        by_hand.append(seconds(partial(subject.export_by_hand, stock)))
        traced.append(by_hand[-1] + seconds(partial(subject.trace_by_hand, bench.folder / "pt")))
        settle()

    def turnarounds(exports: list[Export]) -> list[float]:
        return [one.turnaround for one in exports]

    exporting = "torch.onnx.export"
    yield Row(f"{name}: first export", turnarounds(first), exporting, by_hand, 1.3)
    yield Row(f"{name}: later export", turnarounds(later), exporting, by_hand, 0.33)
    yield Row(f"{name}: later, default formats", turnarounds(by_default), "and trace", traced, 0.5)
    for label, exports in (("first", first), ("later", later), ("default", by_default)):
        print(f"{name}, a {label} export: {stages(exports)}", file=sys.stderr)

    reused = Client().job(later[-1].status.id).download(bench.folder / "reused") / "model.onnx"
    floor = [_floor(bench, subject, reused) for _ in range(1 + bench.repeats)][1:]
    yield Row(f"{name}: the floor of a later export", floor, exporting, by_hand)
    ours, theirs = _inference([reused, stock], subject.inputs)
    yield Row(f"{name}: inference, reused graph", ours, "stock export", theirs, 1.05)


def _run(bench: Bench, model: nn.Module, **options: Any) -> list[Export]:
    """A first export, and then a later one for each share of the size probes."""
    with Exporter(run=bench.new_run(), keep_last=1) as exporter:
        exports = [export(exporter, model, **options) for _ in range(1 + SHARES)]
    if [one.status.graph_reused for one in exports] != [False, *[True] * SHARES]:
        raise SystemExit("The graph was not reused from the second export on.")
    return exports


def _floor(bench: Bench, subject: models.Subject, path: Path) -> float:
    """What no checked export can spare, with one call in each runtime where a job makes a dozen."""
    data, copy = path.read_bytes(), bench.folder / "floor.onnx"
    with bare_stream.receiver(bench.folder / "floor") as send, torch.no_grad():
        began = time.perf_counter()
        send(path.with_name("weights.safetensors"), "write_and_sync")
        with copy.open("wb") as file:
            file.write(data)
            os.fsync(file)
        hashlib.sha256(data)
        feed = {name: tensor.numpy() for name, tensor in subject.inputs.items()}
        onnxruntime.InferenceSession(copy).run(None, feed)
        subject.model(**subject.inputs)
        return time.perf_counter() - began


def tiny_model(bench: Bench) -> Iterator[Row]:
    model, ours, imports = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), [], []
    with Exporter(run=bench.new_run()) as exporter:
        for _ in range(1 + 2 * bench.repeats):
            ours.append(export(exporter, model, torch.randn(2, 8), dynamic_axes="batch").turnaround)
            imports.append(seconds(partial(subprocess.run, [sys.executable, "-c", "import torch"])))
    yield Row("Tiny model: later export", ours[1:], "import torch", imports[1:], 1)


def _inference(paths: list[Path], inputs: dict[str, torch.Tensor]) -> list[list[float]]:
    """The sessions take turns, so that a slow moment falls on both."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    runs = [partial(onnxruntime.InferenceSession(path, options).run, None, feed) for path in paths]
    turns = [[seconds(run) for run in runs] for _ in range(2 + _INFERENCES)]
    return [list(series) for series in zip(*turns[2:], strict=True)]
