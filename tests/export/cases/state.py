"""Values outside the parameters, state that moves, and randomness."""

import random

import numpy as np
import torch
from torch import nn

from tests.export.cases.case import SEQUENCE, STEPS, Head, Stack, case


class Level(Head):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(6))
        self.previous = torch.zeros(6)
        self.calls = 0


@case()
class NonPersistentBuffer(Head):
    def __init__(self):
        super().__init__()
        self.register_buffer("projection", torch.randn(6, 6), persistent=False)

    def forward(self, x):
        return self.head((x @ self.projection).cos())


@case()
class PlainTensorAttribute(Head):
    def __init__(self):
        super().__init__()
        self.centre = torch.randn(6) + 2

    def forward(self, x):
        return self.head(x - self.centre)


@case()
class ExtraState(Head):
    temperature = 0.25

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def forward(self, x):
        return (self.head(x) / self.temperature).softmax(dim=1)


@case()
class HarmlessCounterAndRecording(Level):
    def forward(self, x):
        self.calls += 1
        self.last_logits = self.head(x)
        return self.last_logits.softmax(-1)


@case(STEPS, SEQUENCE, refused="size_dependent_branch", formats=("onnx", "pt2"))
class TableThatGrowsOnDemand(Head):
    table = torch.arange(8.0)

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.table = torch.arange(float(x.shape[1]))
        return self.head(x) + self.table[: x.shape[1], None].sin()


@case()
class InputWrittenInPlace(Head):
    def forward(self, x):
        x -= 0.5
        x[:, 0] = 1
        return self.head(x)


@case(refused="stateful", mentions="'level'")
class BufferMutatedInEval(Level):
    def forward(self, x):
        out = self.head(x - self.level)
        self.level.mul_(0.5).add_(x.mean(dim=0))
        return out


@case(refused="stateful", mentions="'level'")
class RunningMaximum(Level):
    def forward(self, x):
        self.level = torch.maximum(self.level, x.abs().amax(0))
        return self.head(x / self.level)


@case(refused="stateful", mentions="'previous'")
class StateInPlainAttribute(Level):
    def forward(self, x):
        out = self.head(x - self.previous)
        self.previous = x.mean(0)
        return out


@case(refused="stateful", mentions="'calls'")
class CounterThatMattersLater(Level):
    def forward(self, x):
        self.calls += 1
        return self.head(x) * (2 if self.calls > 5000 else 1)


@case(refused="stateful", mentions="'head.bias'")
class ParameterThatLearnsOnline(Head):
    def forward(self, x):
        with torch.no_grad():
            self.head.bias += 0.01 * x.mean()
        return self.head(x)


STEP = 0


@case(refused="stateful", mentions="STEP")
class StateInGlobal(Head):
    def forward(self, x):
        global STEP
        STEP += 1
        return self.head(x) * (STEP % 3)


@case(refused="random_output", mentions="randn_like (state.py")
class RandomSamplingInEval(Head):
    def forward(self, x):
        return self.head(x + torch.randn_like(x))


@case(refused="random_output", mentions="state.py")
class FunctionalDropout(Head):
    def forward(self, x):
        return nn.functional.dropout(self.head(x), 0.1)


@case(refused="random_output", mentions="random module")
class RareCoin(Head):
    def forward(self, x):
        return self.head(-x if random.random() < 0.2 else x)


@case(refused="random_output", mentions="numpy")
class NumpyNoise(Head):
    def forward(self, x):
        return self.head(x) + float(np.random.rand())


@case(refused="random_output")
class GeneratorOfItsOwn(Head):
    def forward(self, x):
        return self.head(x) + np.random.default_rng().random()


@case()
class DrawThatIsIgnored(Head):
    def forward(self, x):
        skip = random.random() < 0.5
        return x[:, :4] if self.training and skip else self.head(x)


@case(refused="non_finite_weights", mentions="running_var")
def nan_running_statistics():
    model = Stack(nn.BatchNorm1d(6), nn.Linear(6, 2))
    model(torch.full((8, 6), torch.inf))
    return model


@case(refused="non_finite_output", mentions="'output'")
class NanOutput(Head):
    def forward(self, x):
        return self.head(x).sqrt()
