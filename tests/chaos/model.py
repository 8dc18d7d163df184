"""A model whose weights follow from its trainer and step, so that any export can be checked."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(2048, 1040).requires_grad_(False)
        self.hidden = nn.Linear(1040, 256)
        self.head = nn.Linear(256, 4)
        # More than a chunk, and the same in every job, so that uploads race with its collection.
        _fill(self.embedding, seed=0)

    def forward(self, x):
        return self.head(self.hidden(self.embedding(x)).relu())

    def learn(self, seat, step):
        _fill(nn.ModuleList([self.hidden, self.head]), seed=1 + seat + 100 * step)
        return self


def example():
    return torch.linspace(-1, 1, 2 * 2048).reshape(2, 2048)


@torch.no_grad()
def _fill(module, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.uniform_(-0.1, 0.1, generator=generator)
