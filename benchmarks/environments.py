"""Whether a job starts later in an environment that the worker has installed for it."""

from __future__ import annotations

import importlib
import subprocess
import sys
import time
from collections.abc import Iterator

import torch
import transformers
from torch import nn

from benchmarks.bench import Bench, export
from benchmarks.results import Row
from offramp import Exporter

PACKAGE = "einops"
_EPOCH_SECONDS = 8
"""Between two exports. The next job's process loads its libraries meanwhile."""


def later_job(bench: Bench) -> Iterator[Row]:
    """Two small BERTs take turns. One holds a layer that the worker has to install."""
    site = bench.folder / "site-packages"
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--target={site}", PACKAGE]
    subprocess.run(install, check=True)
    sys.path.append(str(site))
    layers = nn.Identity(), importlib.import_module("einops.layers.torch").Rearrange("a -> a")
    config = transformers.BertConfig(
        hidden_size=48, intermediate_size=48, num_hidden_layers=2, vocab_size=100
    )
    ids = torch.randint(1, 100, (2, 8))
    series: list[list[float]] = [[], []]
    with Exporter(run=bench.new_run()) as plain, Exporter(run=bench.new_run()) as installed:
        for _ in range(2 + 2 * bench.repeats):
            for exporter, layer, seconds in zip((plain, installed), layers, series, strict=True):
                (model := transformers.BertModel(config)).add_module("extra", layer)
                seconds.append(export(exporter, model, ids, formats=["onnx"]).turnaround)
                time.sleep(_EPOCH_SECONDS)
    yield Row(
        "A later export with installed packages", series[1][2:], "without", series[0][2:], 1.1
    )
