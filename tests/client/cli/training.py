"""An architecture for `push` to name. A worker imports this file."""

import torch
from torch import nn


class Training(nn.Module):
    """Laid out as most LightningModules are."""

    def __init__(self):
        super().__init__()
        self.model = nn.Linear(4, 3)
        self.criterion = nn.CrossEntropyLoss(weight=torch.ones(3))

    def forward(self, input):
        return self.model(input)
