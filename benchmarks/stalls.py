"""How long training stalls, beside one copy of the weights and beside `async_save`."""

from __future__ import annotations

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
from offramp import Exporter
from offramp.snapshot.weights.topology import Topology

_SPOOLING_SECONDS = 1.5
_TARGETS = {"BERT-base": 1.15, "ResNet-50": 1.8}


def _turns(bench: Bench, *actions: Callable[[], float]) -> list[list[float]]:
    """The first two turns only warm up. Snapshots stay on the node, which keeps the cores free."""

    def quietly(action: Callable[[], float]) -> float:
        taken = action()
        time.sleep(_SPOOLING_SECONDS)
        settle()
        return taken

    turns = [list(map(quietly, actions)) for _ in range(2 + 3 * bench.repeats)]
    return [list(series) for series in zip(*turns[2:], strict=True)]


def _submit(exporter: Exporter, model: nn.Module, **options: Any) -> Callable[[], float]:
    def submit() -> float:
        nudge(model)
        return seconds(partial(exporter.submit, model, local_only=True, **options))

    return submit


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
    yield from _beside_a_copy(bench, "Llama 7B on CUDA", subject)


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
    """The time in the call and in the wait before the optimizer, and the whole step's."""
    subject = models.build("GPT-2")
    model, options = subject.model, subject.options
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    on_gpu = torch.cuda.is_available()
    stager = DefaultStager(StagingOptions(on_gpu, True, True, on_gpu))
    blocked: dict[str, list[float]] = {}

    def step(name: str, save: Callable[[], Callable[[], object]]) -> float:
        began = time.perf_counter()
        wait = save()
        in_call = time.perf_counter() - began
        optimizer.zero_grad()
        model(**subject.inputs).logits.square().mean().backward()
        blocked.setdefault(name, []).append(in_call + seconds(wait))
        optimizer.step()
        return time.perf_counter() - began

    def with_offramp() -> Callable[[], object]:
        exporter.submit(model, local_only=True, **options)
        return exporter._wait_for_copy

    def with_async_save() -> Callable[[], object]:
        folder = bench.folder / "checkpoint"
        response: Any = async_save(
            model.state_dict(), checkpoint_id=folder, no_dist=True, async_stager=stager
        )
        return response.staging_completion.result  # type: ignore[no-any-return]

    with _exporter(bench) as exporter:
        exporter.overlap(optimizer)
        ways = {"ours": with_offramp, "theirs": with_async_save, "none": lambda: lambda: None}
        ours, theirs, bare = _turns(bench, *(partial(step, *way) for way in ways.items()))
    stager.close()
    peer = "async_save, staged asynchronously"
    yield Row("GPT-2: blocked in a step", blocked["ours"][2:], peer, blocked["theirs"][2:])
    yield Row("GPT-2: a whole step with overlap", ours, peer, theirs)
    yield Row("GPT-2: a whole step with overlap", ours, "no snapshot", bare)


def with_samples(bench: Bench) -> Iterator[Row]:
    """Two exporters take turns with one model. One has a written example, and one watches."""
    subject = models.build("BERT-base")
    model, shapes = subject.model, [(8, 128), (8, 96), (8, 64), (3, 64)]
    with _exporter(bench) as plain, _exporter(bench) as watching:
        with watching.watch(model), torch.no_grad():
            for ids in (torch.randint(1, 30_000, shape) for shape in shapes):
                model(input_ids=ids, attention_mask=torch.ones_like(ids))
        submits = partial(plain.submit, **subject.options), watching.submit
        timed = (partial(seconds, partial(each, model, local_only=True)) for each in submits)
        written, recorded = _turns(bench, *timed)
    yield Row("BERT-base: submit() with samples", recorded, "without", written, 1.1)
