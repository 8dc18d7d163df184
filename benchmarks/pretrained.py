"""The first export of each model of `make test-models`, beside a bare one."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.bench import Bench, export, settle, stages
from benchmarks.models import Subject, warm_up_stock_exporter
from benchmarks.results import Row, seconds
from offramp import Exporter


def first_exports(bench: Bench) -> Iterator[Row]:
    stock = bench.folder / "stock.onnx"
    warm_up_stock_exporter(stock)
    for name, subject in _subjects():
        ours, by_hand = [], []
        for _ in range(bench.repeats):
            with Exporter(run=bench.new_run()) as exporter:
                ours.append(export(exporter, subject.model, **subject.options))
            by_hand.append(seconds(partial(subject.export_by_hand, stock)))
            settle()
        print(f"{name}: {stages(ours)}; by hand {by_hand[-1]:.2f}", file=sys.stderr)
        turnarounds = [one.turnaround for one in ours]
        yield Row(f"{name}: first export", turnarounds, "torch.onnx.export", by_hand, 2)


def _subjects() -> Iterator[tuple[str, Subject]]:
    known: Any = importlib.import_module("tests.export.well_known")
    for name, architecture in known.MODELS.items():
        # The stock exporter fails on T5's fused attention, and on any key-value cache.
        options = {"attn_implementation": "eager"} if "t5" in name else {}
        model = getattr(transformers, architecture.class_name).from_pretrained(name, **options)
        for module in model.modules():
            if hasattr(module, "config"):
                module.config.use_cache = False
        inputs, axes = known.example_for(name, model), architecture.axes
        if axes == "batch":
            axes = {key: {0: "batch"} for key in inputs}
        yield name, Subject(model, inputs, axes)
    with known.importing_timm() as timm:
        model = timm.create_model(known.TIMM_MODEL, pretrained=True).eval()
        images = {"x": torch.randn(2, 3, 224, 224)}
        yield f"timm/{known.TIMM_MODEL}", Subject(model, images, {"x": {0: "batch"}})
