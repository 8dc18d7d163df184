"""Dtypes, and healthy models that a naive comparison would refuse."""

import torch
from torch import nn

from tests.export.cases.case import ROWS, Head, Stack, case, normal


def rows_of(dtype):
    return lambda: [(x.to(dtype),) for (x,) in ROWS()]


@case(rows_of(torch.bfloat16))
def bfloat16_weights():
    return Stack(nn.Linear(6, 8), nn.LayerNorm(8)).bfloat16()


@case(rows_of(torch.float16))
def float16_weights():
    return Stack(nn.Linear(6, 8), nn.LayerNorm(8)).half()


@case(rows_of(torch.float64))
def float64_weights():
    return Stack(nn.Linear(6, 8), nn.Tanh()).double()


@case(lambda: [(torch.randint(256, (n, 6), dtype=torch.uint8),) for n in (3, 1, 7)])
class BytesInIntegersAndFlagsOut(Head):
    def forward(self, x):
        logits = self.head(x.float() / 255 - 0.5)
        return logits.argmax(1), logits > 0, (x.long() - 128) // 7


@case()
class MaskedLogits(Head):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0, -torch.inf, 0, -1e9]))

    def forward(self, x):
        return self.head(x) + self.mask


@case()
class TiesUnderArgmax(Head):
    def forward(self, x):
        return (self.head(x) - 0.5).relu().argmax(1)


@case(normal((4, 16, 6), (1, 16, 6)))
class SaturatedAttention(Head):
    def forward(self, x):
        for _ in range(3):
            x = x + (x @ x.transpose(1, 2) / 2).softmax(-1) @ x
        return self.head(x).sin()


@case()
class OutputThatCancels(Head):
    def forward(self, x):
        logits = self.head(x)
        return logits, (logits - logits.mean(1, keepdim=True)).sum(1)


@case(lambda: [(torch.rand(n, 6) + 0.1,) for n in (3, 1, 7)])
class PositiveInputsOnly(Head):
    def forward(self, x):
        return self.head(x.log()).relu()


@case(lambda: [(torch.zeros(1, 6),), *ROWS()])
class ExampleOfZeros(Head):
    def forward(self, x):
        return nn.functional.normalize(self.head(x))


@case(refused="unstable", formats=("onnx",))
class Chaos(Head):
    def forward(self, x):
        for _ in range(12):
            x = (x * 30).sin()
        return x
