"""How long training stalls, beside one copy of the weights and beside `async_save`."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import async_save

from benchmarks import models
from benchmarks.bench import Bench, nudge, settle
from benchmarks.results import Row, seconds
from offramp import Evaluation, Exporter
from offramp.snapshot.weights.topology import Topology

_ON_CUDA = "Llama 7B on CUDA"
_TARGETS = {"BERT-base": 1.15, "ResNet-50": 1.8, _ON_CUDA: 1.1}
_MOST_LOST_SECONDS = 0.05

_Saving = tuple[Callable[[], object], Callable[[], object]]
"""What waits until the weights may change, and what until they are on the disk."""


def _turns(bench: Bench, *actions: Callable[[], float]) -> list[list[float]]:
    """The first two turns only warm up. Snapshots stay on the node, which keeps the cores free."""

    def quietly(action: Callable[[], float]) -> float:
        taken = action()
        settle()
        return taken

    turns = [list(map(quietly, actions)) for _ in range(2 + 3 * bench.repeats)]
    return [list(series) for series in zip(*turns[2:], strict=True)]


def _submit(exporter: Exporter, model: nn.Module, **options: Any) -> Callable[[], float]:
    def submit() -> float:
        nudge(model)
        return _stall(exporter, model, options)

    return submit


def _stall(exporter: Exporter, model: nn.Module, options: dict[str, Any]) -> float:
    began = time.perf_counter()
    job = exporter.submit(model, local_only=True, **options)
    taken = time.perf_counter() - began
    job.wait()
    return taken


def _copy(model: nn.Module) -> Callable[[], float]:
    tensors = list(model.state_dict().values())
    targets = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in tensors]

    def copy() -> None:
        for target, tensor in zip(targets, tensors, strict=True):
            target.copy_(tensor, non_blocking=True)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def timed() -> float:
        nudge(model)
        return seconds(copy)

    return timed


def _exporter(bench: Bench) -> Exporter:
    return Exporter(run=bench.new_run(), keep_local=1)


def by_model(bench: Bench) -> Iterator[Row]:
    for name in models.NAMES:
        yield from _beside_a_copy(bench, name, models.build(name))


def by_topology(bench: Bench) -> Iterator[Row]:
    """What it saves to know that the model's structure has not changed."""
    many = models.Subject(models.Stack(20_000, 8), {"x": torch.randn(2, 8)}, {})
    for name, subject in (("ResNet-50", models.build("ResNet-50")), ("20,000 tensors", many)):
        with _exporter(bench) as exporter:
            submit = _submit(exporter, subject.model, **subject.options)
            afresh = mock.patch.object(Topology, "of", mock.Mock(return_value=None))(submit)
            ours, theirs, copies = _turns(bench, submit, afresh, _copy(subject.model))
        yield Row(f"{name}: submit()", ours, "without the cached topology", theirs, 1)
    yield Row(f"{name}: submit()", ours, "one copy", copies)


def on_cuda(bench: Bench) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("There is no CUDA device, so its rows are left out.", file=sys.stderr)
        return
    with torch.device("cuda"):
        subject = models.llama(7)
        batch = {"input_ids": torch.randint(1, 30_000, (4, 512))}
    with _exporter(bench) as exporter, exporter.watch(subject.model):
        first = _submit(exporter, subject.model, **subject.options)()
    yield from _beside_a_copy(bench, _ON_CUDA, subject)
    yield Row(f"{_ON_CUDA}: a first submit()", [first], "one copy", [_copy(subject.model)()], 2)
    yield from _in_a_step(bench, _ON_CUDA, subject, batch)


def _beside_a_copy(bench: Bench, name: str, subject: models.Subject) -> Iterator[Row]:
    model = subject.model
    optimizer = torch.optim.SGD(model.parameters())
    with _exporter(bench) as plain, _exporter(bench) as overlapping:
        overlapping.overlap(optimizer)
        submits = (_submit(each, model, **subject.options) for each in (plain, overlapping))
        stalls, overlapped, copies = _turns(bench, *submits, _copy(model))
    yield Row(f"{name}: submit()", stalls, "one copy", copies, _TARGETS.get(name))
    target = 0.3 if name == "GPT-2" else None
    yield Row(f"{name}: submit() with overlap", overlapped, "one copy", copies, target)


def lost_per_step(bench: Bench) -> Iterator[Row]:
    subject = models.build("GPT-2")
    return _in_a_step(bench, "GPT-2", subject, subject.inputs)


def _in_a_step(
    bench: Bench, name: str, subject: models.Subject, batch: dict[str, torch.Tensor]
) -> Iterator[Row]:
    """The time in the call and in the wait before the optimizer, and the whole step's."""
    model, on_gpu = subject.model, next(subject.model.parameters()).is_cuda
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    stager = DefaultStager(StagingOptions(on_gpu, True, True, on_gpu))
    blocked: dict[str, list[float]] = {}

    def step(way: str, save: Callable[[], _Saving]) -> float:
        began = time.perf_counter()
        await_copy, await_disk = save()
        in_call = time.perf_counter() - began
        optimizer.zero_grad()
        model(**batch).logits.square().mean().backward()
        blocked.setdefault(way, []).append(in_call + seconds(await_copy))
        optimizer.step()
        next(model.parameters()).flatten()[0].item()  # A GPU has then caught up.
        taken = time.perf_counter() - began
        await_disk()
        return taken

    def with_offramp() -> _Saving:
        job = exporter.submit(model, local_only=True, **subject.options)
        return exporter._wait_for_copy, job.wait

    def with_async_save() -> _Saving:
        folder = bench.folder / "checkpoint"
        response: Any = async_save(
            model.state_dict(), checkpoint_id=folder, no_dist=True, async_stager=stager
        )
        return response.staging_completion.result, response.upload_completion.result

    def with_nothing() -> _Saving:
        return lambda: None, lambda: None

    with _exporter(bench) as exporter:
        exporter.overlap(optimizer)
        ways = {"ours": with_offramp, "theirs": with_async_save, "none": with_nothing}
        ours, theirs, bare = _turns(bench, *(partial(step, *way) for way in ways.items()))
    stager.close()
    peer, what = "async_save, staged asynchronously", f"{name}: a whole step with overlap"
    yield Row(f"{name}: blocked in a step", blocked["ours"][2:], peer, blocked["theirs"][2:])
    yield Row(what, ours, peer, theirs, 1)
    most = 1 + _MOST_LOST_SECONDS / statistics.median(bare) if on_gpu else None
    yield Row(what, ours, "no snapshot", bare, most)


def with_samples(bench: Bench) -> Iterator[Row]:
    """Two exporters take turns with one model. One has a written example, and one watches."""
    subject = models.build("BERT-base")
    model, shapes = subject.model, [(8, 128), (8, 96), (8, 64), (3, 64)]
    with _exporter(bench) as plain, _exporter(bench) as watching:
        with watching.watch(model), torch.no_grad():
            for ids in (torch.randint(1, 30_000, shape) for shape in shapes):
                model(input_ids=ids, attention_mask=torch.ones_like(ids))
        submits = (
            partial(_stall, *each)
            for each in ((plain, model, subject.options), (watching, model, {}))
        )
        written, recorded = _turns(bench, *submits)
    yield Row("BERT-base: submit() with samples", recorded, "without", written, 1.1)


def with_evaluation(bench: Bench) -> Iterator[Row]:
    subject = models.build("BERT-base")
    batches = [({"input_ids": torch.randint(1, 30_000, (512, 512))}, 0) for _ in range(128)]
    held_out = Evaluation(batches, lambda outputs, targets: {"rows": len(targets)})
    with _exporter(bench) as plain, _exporter(bench) as scoring:
        without, scored = _turns(
            bench,
            _submit(plain, subject.model, **subject.options),
            _submit(scoring, subject.model, **subject.options, evaluation=held_out),
        )
    yield Row("BERT-base: submit() with a set of 256 MiB", scored, "without", without, 1.1)
