"""How fast the exported files run: generation with a cache, and int8."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
import transformers

from benchmarks.bench import Bench, export
from benchmarks.results import Row, seconds
from offramp import Client, Exporter

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPTIMUM = Path(__file__).parents[1] / ".tools" / "optimum"
_PROMPT, _TOKENS = 64, 64


def generation(bench: Bench) -> Iterator[Row]:
    model = transformers.AutoModelForCausalLM.from_pretrained(_CHAT_MODEL, dtype=torch.float32)
    ids = torch.randint(3, 10_000, (2, 8), generator=torch.Generator().manual_seed(0))
    with Exporter(run=bench.new_run()) as exporter:
        axes = {"input_ids": {0: "batch", 1: "length"}}
        export(exporter, model, ids, dynamic_axes=axes, formats=["onnx", "onnx-generate"])
    folder, theirs = Client().latest(exporter.run).download(bench.folder / "ours"), bench.folder
    subprocess.run(
        [sys.executable, "-m", "optimum.exporters.onnx", "--model", _CHAT_MODEL, theirs],
        env=os.environ | {"PYTHONPATH": str(_OPTIMUM)},
        check=True,
    )
    paths = folder / "onnx/model.onnx", folder / "model.onnx", theirs / "model.onnx"
    runs = [partial(_generate, onnxruntime.InferenceSession(path)) for path in paths]
    turns = [[seconds(run) / _TOKENS for run in runs] for _ in range(1 + bench.repeats)]
    cached, uncached, optimum = map(list, zip(*turns[1:], strict=True))
    yield Row("SmolLM2-135M: a token", cached, "without a cache", uncached, 1 / 4)
    yield Row("SmolLM2-135M: a token", cached, "optimum-onnx's export", optimum, 1)


def _generate(session: Any) -> None:
    ids, ports = numpy.arange(100, 100 + _PROMPT)[None], session.get_inputs()
    outputs = [port.name.replace("present", "past_key_values") for port in session.get_outputs()]
    state = {
        port.name: numpy.zeros((1, port.shape[1], 0, port.shape[3]), numpy.float32)
        for port in ports
        if port.name in outputs
    }
    new = slice(None)
    for _ in range(_TOKENS):
        mask = numpy.ones_like(ids)
        feed = {"input_ids": ids[:, new], "position_ids": mask.cumsum(1)[:, new] - 1}
        feed |= {"attention_mask": mask, **state}
        logits, *present = session.run(None, {port.name: feed[port.name] for port in ports})
        state = dict(zip(outputs[1:], present, strict=True))
        ids = numpy.concatenate([ids, logits[:, -1:].argmax(-1)], 1)
        new = slice(-1, None) if state else new


def int8(bench: Bench) -> Iterator[Row]:
    torch.manual_seed(0)
    sizes: dict[str, Any] = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    model = transformers.ResNetModel(config)
    with Exporter(run=bench.new_run()) as exporter, torch.no_grad():
        for _ in range(20):  # Gives batch norm the statistics that training would.
            model(torch.randn(2, 3, 224, 224))
        exporter.watch(model.train(False))
        model(torch.randn(16, 3, 224, 224))
        job = exporter.submit(model, formats=["onnx-int8"], outputs=["pooler_output"])
    if error := job.wait().error:
        raise SystemExit(f"An export failed: {error}")
    entry = json.loads(job.read("manifest.json"))["formats"]["onnx-int8"]
    ours, theirs = [entry["latency_ms"]], [entry["float32_latency_ms"]]
    yield Row(f"ResNet-18: int8, {entry['route']}", ours, "float32", theirs, 1 / 2, "ms")
