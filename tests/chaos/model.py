"""A model whose weights follow from its trainer and serial, so that any export can be checked."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(2048, 1040).requires_grad_(False)
        self.hidden = nn.Linear(1040, 256)
        self.head = nn.Linear(256, 4)
        # More than a chunk, and the same in many jobs, so that uploads race with its collection.
        _fill(self.embedding, seed=0)

    def forward(self, x):
        return self.head(self.hidden(self.embedding(x)).relu())

    def learn(self, seat, serial):
        _fill(nn.ModuleList([self.hidden, self.head]), seed=1 + seat + 100 * serial)
        return self

    def trained(self):
        """All that a job holds if it is not converted."""
        return {key: value for key, value in self.state_dict().items() if "embedding" not in key}


def example():
    return torch.linspace(-1, 1, 2 * 2048).reshape(2, 2048)


@torch.no_grad()
def _fill(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.uniform_(-0.1, 0.1, generator=generator)


def formats(serial, convert_every):
    turn, rest = divmod(serial, convert_every)
    return () if rest else ("onnx",) if turn % 4 else ("onnx", "torchscript")
