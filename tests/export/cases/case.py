"""How a case is declared."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

FORMATS = ("onnx", "torchscript", "pt2")
BATCH = {"x": {0: "batch"}}
SEQUENCE = {"x": {0: "batch", 1: "length"}}
IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}


def normal(*shapes):
    return lambda: [(torch.randn(shape),) for shape in shapes]


ROWS = normal((3, 6), (3, 6), (1, 6), (7, 6))
STEPS = normal((2, 5, 6), (1, 3, 6), (2, 48, 6), (3, 1, 6))
IMAGES = normal((2, 3, 12, 12), (1, 3, 12, 12), (2, 3, 13, 14), (5, 3, 24, 18))


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    calls: Callable[[], list[tuple]] = ROWS
    """The example, and then inputs that the pipeline never sees and that judge its artifacts."""
    axes: dict = field(default_factory=lambda: BATCH)
    refused: str | None = None
    """The code with which the formats in `formats` are refused. The others must be delivered."""
    formats: tuple[str, ...] = FORMATS
    mentions: str = ""

    def build(self):
        """The model as a trainer holds it: in training mode."""
        torch.manual_seed(0)
        return self.make().train()

    def inputs(self):
        torch.manual_seed(1)
        return self.calls()


CASES: dict[str, Case] = {}


def case(*args, **kwargs):
    def register(make):
        CASES[re.sub(r"(?<!^)(?=[A-Z])", "_", make.__name__).lower()] = Case(make, *args, **kwargs)
        return make

    return register


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        return self.head(x)


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)
