"""The benchmark's models: the real architectures, with random weights."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

NAMES = ("ResNet-50", "BERT-base", "GPT-2")

_LLAMA_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
_LLAMAS = {
    1.1: (2048, 5632, 19, 32, 32),
    7: (4096, 11008, 32, 32, 32),
    70: (8192, 28672, 80, 64, 8),
}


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

    def trace_by_hand(self, path: Path) -> None:
        inputs: Any = self.inputs
        traced = torch.jit.trace(
            self.model, example_kwarg_inputs=inputs, strict=False, check_trace=False
        )
        torch.jit.save(traced, path)


def warm_up_stock_exporter(path: Path) -> None:
    """Its imports are not held against it."""
    torch.onnx.export(nn.Linear(2, 2).eval(), (torch.ones(1, 2),), path, verbose=False)


def build(name: str) -> Subject:
    torch.manual_seed(0)
    model: nn.Module
    if name == "ResNet-50":
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig())
        images = {"pixel_values": torch.randn(2, 3, 224, 224)}
        _as_if_trained(model)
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
    _as_if_trained(model)
    return Subject(model, inputs, {name: {0: "batch", 1: "length"} for name in inputs})


def llama(billions: float) -> Subject:
    """In bfloat16. Those of 7 and 70 billion parameters have the shapes of Llama 2."""
    sizes: dict[str, Any] = dict(zip(_LLAMA_SIZES, _LLAMAS[billions], strict=True))
    config = transformers.LlamaConfig(use_cache=False, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    inputs = {"input_ids": torch.randint(1, 30_000, (2, 16))}
    return Subject(model.train(False), inputs, {"input_ids": {0: "batch", 1: "length"}})


def _as_if_trained(model: nn.Module) -> None:
    """While biases grow from zero, every export probes all sizes, as only early ones do."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.01)


class Stack(nn.Module):
    """Any number of tensors of any size, each of which takes part."""

    def __init__(self, tensors: int, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
