"""Inputs and outputs that are not one tensor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tests.export.cases.case import ROWS, Head, case


@dataclass
class Prediction:
    loss: torch.Tensor | None
    logits: torch.Tensor
    hidden: torch.Tensor


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@case()
class DataclassOutput(Head):
    def forward(self, x, labels=None):
        return Prediction(None, self.head(x.tanh()), x.tanh())


@case(lambda: [({"user": x, "bias": None, "item": x.cos()},) for (x,) in ROWS()])
class DictInputWithNone(Head):
    def forward(self, x):
        joint = self.head(x["user"]) * self.head(x["item"])
        return {"score": joint.sum(dim=1) if x["bias"] is None else x["bias"], "joint": joint}


@case(lambda: [([Pair(x, x.cos()), Prediction(None, -x, x)], True, "sum") for (x,) in ROWS()])
class NestedInputsAndFlags(Head):
    def forward(self, x, negate, reduction):
        total = getattr(self.head(x[0].left * x[0].right + x[1].logits), reduction)(1)
        return [Pair(-total if negate else total, x[1].hidden.exp())]


@case(lambda: [(x, torch.ones(2), x) for (x,) in ROWS()], {"x": {0: "n"}, "same": {0: "n"}})
class UnusedAndAliasedInputs(Head):
    def forward(self, x, unused, same):
        return self.head(x - 2 * same)


@case()
class OutputsThatAreInputsWeightsAndTwins(Head):
    def forward(self, x):
        logits = self.head(x)
        return {"x": x, "logits": logits, "again": logits, "bias": self.head.bias}


@case(refused="bad_outputs", mentions="Normal")
class DistributionOutput(Head):
    def forward(self, x):
        return torch.distributions.Normal(self.head(x), 1.0)
