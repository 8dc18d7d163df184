"""Language models past 2 GB: each stage's time and memory, and the bytes written and stored."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from torch import distributed, multiprocessing
from torch.distributed.fsdp import fully_shard

from benchmarks import models
from benchmarks.bench import Bench
from benchmarks.results import Row, seconds
from offramp import Client, Exporter
from offramp_export.formats.generate.convert import convert
from offramp_export.formats.generate.learned import Learned
from offramp_export.formats.generate.steps import Decoder
from offramp_export.prepare.inference import inference

_RANKS = 2
_FORMATS = ["onnx", "onnx-generate"]
_MOST_GB_FOR_7B = 6
_CLEANING_SECONDS = 3


def sharded(bench: Bench) -> Iterator[Row]:
    """1.1 billion parameters, from FSDP."""
    run, jobs = bench.new_run(), multiprocessing.get_context("spawn").SimpleQueue()
    for step, label in enumerate(("first", "later")):
        usage = _Usage(bench)
        # The ranks end before the export does, since one machine has to hold both.
        multiprocessing.spawn(_train, (run, step, bench.folder, jobs, _FORMATS), _RANKS)  # type: ignore[attr-defined, no-untyped-call]
        job_id, size = jobs.get()
        yield from usage.rows(f"Llama 1.1B, {label}", job_id, size, 0.75)


def merged(bench: Bench) -> Iterator[Row]:
    """The same with LoRA on every linear layer, as a folder for Transformers."""
    jobs, usage = multiprocessing.get_context("spawn").SimpleQueue(), _Usage(bench)
    given = bench.new_run(), 0, bench.folder, jobs, ["huggingface"]
    multiprocessing.spawn(_train, given, _RANKS)  # type: ignore[attr-defined, no-untyped-call]
    job_id, size = jobs.get()
    memory, *others = usage.rows("Llama 1.1B, merged", job_id, size, 0.75)
    # The targets for bytes are for graphs, which point at the weights. A folder is a second copy.
    yield from (memory, *(replace(each, target=None) for each in others))


def pushed(bench: Bench) -> Iterator[Row]:
    size = _save_llama(checkpoint := bench.folder / "checkpoint")
    usage, run = _Usage(bench), bench.new_run()
    flags = [f"--format={name}" for name in _FORMATS]
    flags += ["--input=input_ids=int64[batch=2,length=16]", f"--run={run}", "--no-wait"]
    with psutil.Popen([sys.executable, "-m", "offramp", "push", checkpoint, *flags]) as push:
        while push.poll() is None:
            usage.note("push", [push])
    if push.returncode:
        raise SystemExit("The push failed.")
    shutil.rmtree(checkpoint)
    (job,) = Client().jobs(run)
    yield from usage.rows("Llama 7B", job.id, size, _MOST_GB_FOR_7B * 1e9 / size)


def on_meta(bench: Bench) -> Iterator[Row]:
    """A graph needs no weights, so its conversion should grow with the layers alone."""
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        small, large = pool.map(_convert_on_meta, (7, 70))
    for what, unit, ours, theirs in zip(("time", "memory"), ("s", "GB"), large, small, strict=True):
        yield Row(f"Llama 70B on meta: {what}", [ours], "7B", [theirs], 80 / 32, unit)


def _convert_on_meta(billions: float) -> tuple[float, float]:
    with torch.device("meta"), inference():
        model = models.llama(billions).model.float()
        step = Decoder(model, Learned(model))
        taken = seconds(partial(convert, step, None, upcast=False, by_token=False))
    return taken, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1e6


def _save_llama(folder: Path) -> int:
    """A layer at a time, with the spread that its constructor would give it. Returns the size."""
    with torch.device("meta"):
        model: Any = models.llama(7).model
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    state, files = model.state_dict(), dict[str, str]()
    for number, (_, keys) in enumerate(groupby(state, lambda key: key.split(".")[:3])):
        shard = {key: torch.ones_like(state[key], device="cpu") for key in keys}
        for weight in (each for each in shard.values() if each.dim() > 1):
            weight.copy_(torch.empty(weight.shape).uniform_(-0.035, 0.035))
        save_file(shard, folder / (name := f"model-{number}.safetensors"), {"format": "pt"})
        files |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sum(each.nbytes for each in state.values())


def _train(
    rank: int, run: str, step: int, folder: Path, jobs: SimpleQueue[object], formats: list[str]
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{folder}/meeting-{step}"
    distributed.init_process_group("gloo", meeting, rank=rank, world_size=_RANKS)
    subject = models.llama(1.1)
    model = subject.model
    layers = list(model.get_submodule("model.layers").children())
    if "huggingface" in formats:
        import peft

        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    for module in (*layers, model):
        fully_shard(module)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + step / 64)
    with Exporter(run=run) as exporter:
        exporter.watch(model)
        with torch.no_grad():
            model(**subject.inputs)
        job = exporter.submit(
            model, subject.inputs, step=step, dynamic_axes=subject.axes, formats=formats
        )
        exporter.close(patience=600)
    if rank == 0:
        jobs.put((job.id, sum(2 * parameter.numel() for parameter in model.parameters())))
    distributed.barrier()
    distributed.destroy_process_group()


class _Usage:
    """From now on: what reaches the machine's disks, and any process's memory but mapped files."""

    def __init__(self, bench: Bench) -> None:
        self._storage, self._memory = bench.folder / "data" / "storage", dict[str, float]()
        self._written, self._stored = _written(), self._held()

    def note(self, stage: str, processes: Iterable[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                used = process.memory_info()
                self._memory[stage] = max(self._memory.get(stage, 0), used.rss - used.shared)
        time.sleep(0.1)

    def rows(self, what: str, job_id: str, size: int, most_memory: float) -> Iterator[Row]:
        job = Client().job(job_id)
        while not (status := job.status()).state.is_final:
            self.note(status.stage, psutil.Process().children(recursive=True))
        if status.error:
            raise SystemExit(f"The export failed: {status.error}")
        time.sleep(_CLEANING_SECONDS)
        print(f"{what}, of {size / 1e9:.2f} GB:", file=sys.stderr)
        for stage in self._memory | dict(status.timings):
            taken, memory = status.timings.get(stage, 0), self._memory.get(stage, 0) / 1e9
            print(f"  {stage}: {taken:.0f} s, {memory:.1f} GB", file=sys.stderr)
        for label, amount, target in (
            ("memory", max(self._memory.values()), most_memory),
            ("written", _written() - self._written, 1.2),
            ("stored", self._held() - self._stored, 1.05),
        ):
            yield Row(f"{what}: {label}", [amount / 1e9], "its weights", [size / 1e9], target, "GB")

    def _held(self) -> int:
        files = (path.stat() for path in self._storage.rglob("*") if path.is_file())
        return sum({file.st_ino: file.st_size for file in files}.values())


def _written() -> int:
    os.sync()
    counters = psutil.disk_io_counters()
    assert counters is not None
    return counters.write_bytes
