"""How long training stalls, and how long an export takes, beside doing it by hand."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict_saver import async_save

from benchmarks import models
from benchmarks.bench import Bench, export, nudge, settle
from benchmarks.results import Row, seconds
from offramp import Client, Exporter

_INFERENCES = 30
_SPOOLING_SECONDS = 2


def one_model(bench: Bench, name: str) -> Iterator[Row]:
    subject = models.build(name)
    model, stock = subject.model, bench.folder / "stock.onnx"
    # The stock exporter's imports are not held against it.
    torch.onnx.export(nn.Linear(2, 2).eval(), (torch.ones(1, 2),), stock, verbose=False)
    targets = [torch.zeros_like(tensor) for tensor in model.state_dict().values()]
    first, later, after_check, by_hand, copies, saves = [], [], [], [], [], []

    for _ in range(bench.repeats):
        run = bench.new_run()
        with Exporter(run=run, keep_last=1) as exporter:
            first.append(export(exporter, model, **subject.options))
            exports = [export(exporter, model, **subject.options) for _ in range(3)]
            later += exports[1:]
        with Exporter(run=run, keep_last=1) as exporter:
            exporter.check(model, **subject.options)
            settle()
            after_check.append(seconds(partial(exporter.submit, model, **subject.options)))
        Client().jobs(run)[-1].cancel()
        settle()
        for _ in range(2):
            nudge(model)
            copies.append(seconds(partial(copy, model, targets)))
            saves.append(_async_save(model, bench.folder / "checkpoint"))
        by_hand.append(seconds(partial(subject.export_by_hand, stock)))
        settle()
    if any(one.status.graph_reused for one in first) or not all(
        one.status.graph_reused for one in later
    ):
        raise SystemExit(f"{name}: the graph was not reused from the second export on.")

    def target(value: float) -> float | None:
        return value if name == "BERT-base" else None

    stalls, exporting = [one.stall for one in later], "torch.onnx.export"
    yield Row(f"{name}: submit()", stalls, "one copy", copies, target(2))
    yield Row(f"{name}: submit()", stalls, "async_save, blocking", saves, target(1 / 3))
    yield Row(f"{name}: submit()", stalls, exporting, by_hand, target(1 / 150))
    yield Row(f"{name}: submit() after check()", after_check, "later", stalls, 2)
    converts = [[one.status.timings["convert"] for one in series] for series in (later, first)]
    yield Row(f"{name}: later convert stage", converts[0], "the first", converts[1], 0.1)
    yield Row(f"{name}: later export", [one.turnaround for one in later], exporting, by_hand, 0.7)
    yield Row(f"{name}: first export", [one.turnaround for one in first], exporting, by_hand, 2)
    for label, one in (("first", first[-1]), ("later", later[-1])):
        stages = ", ".join(f"{stage} {s:.2f}" for stage, s in one.status.timings.items())
        print(f"{name}, a {label} export: {stages}", file=sys.stderr)

    reused = Client().latest(run).download(bench.folder / "reused") / "model.onnx"
    ours, theirs = _inference([reused, stock], subject.inputs)
    yield Row(f"{name}: inference, reused graph", ours, "stock export", theirs, 1.05)


def with_samples(bench: Bench) -> Iterator[Row]:
    """Two exporters take turns with one model. One has a written example, and one watches.

    The snapshots stay on the node, which costs the same stall and keeps the cores free.
    """
    subject = models.build("BERT-base")
    written: list[float] = []
    recorded: list[float] = []
    model, shapes = subject.model, [(8, 128), (8, 96), (8, 64), (3, 64)]
    batches = [torch.randint(1, 30_000, shape) for shape in shapes]
    with (
        Exporter(run=bench.new_run(), keep_local=1) as plain,
        Exporter(run=bench.new_run(), keep_local=1) as watching,
    ):
        with watching.watch(model), torch.no_grad():
            for ids in batches:
                model(input_ids=ids, attention_mask=torch.ones_like(ids))
        for _ in range(2 + 5 * bench.repeats):
            for stalls, submit in (
                (written, partial(plain.submit, **subject.options)),
                (recorded, watching.submit),
            ):
                stalls.append(seconds(partial(submit, model, local_only=True)))
                time.sleep(_SPOOLING_SECONDS)
                settle()
    yield Row("BERT-base: submit() with samples", recorded[2:], "without", written[2:], 1.1)


def tiny_model(bench: Bench) -> Iterator[Row]:
    model, ours, imports = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), [], []
    with Exporter(run=bench.new_run()) as exporter:
        for _ in range(1 + 2 * bench.repeats):
            ours.append(export(exporter, model, torch.randn(2, 8), dynamic_axes="batch").turnaround)
            imports.append(seconds(partial(subprocess.run, [sys.executable, "-c", "import torch"])))
    yield Row("Tiny model: later export", ours[1:], "import torch", imports[1:], 1)


def on_cuda(bench: Bench) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("There is no CUDA device, so its row is left out.", file=sys.stderr)
        return
    model = models.build("BERT-base").model.cuda()
    tensors = model.state_dict().values()
    targets = [torch.zeros_like(tensor, device="cpu").pin_memory() for tensor in tensors]
    stalls, copies = [], []
    with Exporter(run=bench.new_run(), keep_last=1) as exporter:
        for _ in range(2 + 2 * bench.repeats):
            stalls.append(export(exporter, model, formats=()).stall)
            copies.append(seconds(partial(copy, model, targets)))
    yield Row("BERT-base on CUDA: submit()", stalls[2:], "one pinned copy", copies[2:], 2)


def copy(model: nn.Module, targets: list[torch.Tensor]) -> None:
    for target, tensor in zip(targets, model.state_dict().values(), strict=True):
        target.copy_(tensor, non_blocking=True)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _async_save(model: nn.Module, folder: Path) -> float:
    pending: list[object] = []
    state = model.state_dict()
    blocked = seconds(lambda: pending.append(async_save(state, checkpoint_id=folder, no_dist=True)))
    assert isinstance(pending[0], Future)
    pending[0].result()
    settle()
    return blocked


def _inference(paths: list[Path], inputs: dict[str, torch.Tensor]) -> list[list[float]]:
    """The sessions take turns, so that a slow moment falls on both."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    runs = [partial(onnxruntime.InferenceSession(path, options).run, None, feed) for path in paths]
    turns = [[seconds(run) for run in runs] for _ in range(2 + _INFERENCES)]
    return [list(series) for series in zip(*turns[2:], strict=True)]
