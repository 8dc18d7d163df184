"""The benchmark's models: the real architectures, with random weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

NAMES = ("ResNet-50", "BERT-base", "GPT-2")


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    inputs: dict[str, torch.Tensor]
    axes: dict[str, dict[int, str]]

    @property
    def options(self) -> dict[str, Any]:
        return {"kwargs": self.inputs, "dynamic_axes": self.axes, "formats": ["onnx"]}

    def export_by_hand(self, path: Path) -> None:
        dynamic = torch.export.Dim.DYNAMIC
        shapes = {name: dict.fromkeys(axes, dynamic) for name, axes in self.axes.items()}
        torch.onnx.export(
            self.model, (), path, kwargs=self.inputs, dynamic_shapes=shapes, verbose=False
        )


def build(name: str) -> Subject:
    torch.manual_seed(0)
    model: nn.Module
    if name == "ResNet-50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
        images = {"pixel_values": torch.randn(2, 3, 224, 224)}
        with torch.no_grad():
            for _ in range(20):  # Gives batch norm the statistics that training would.
                model(torch.randn(2, 3, 64, 64))
        return Subject(model.eval(), images, {"pixel_values": {0: "batch"}})
    if name == "BERT-base":
        model = transformers.BertModel(transformers.BertConfig())
    else:  # The stock exporter fails on the cache.
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    ids = torch.randint(1, 30_000, (2, 64))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    model.train(False)
    return Subject(model, inputs, {name: {0: "batch", 1: "length"} for name in inputs})


class Stack(nn.Module):
    """Any number of tensors of any size, each of which takes part."""

    def __init__(self, tensors: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
