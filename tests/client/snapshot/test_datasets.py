"""Data that hangs on a model stays on the node, unless the model may compute with it."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Options
from tests.snapshots import save

ROWS = 2**17
KINDS = {
    "tensor": lambda: torch.ones(ROWS, 4),
    "array": lambda: torch.ones(ROWS, 4).numpy(),
    "dataset": lambda: TensorDataset(torch.ones(ROWS, 4)),
    "list": lambda: [f"row number {row}" for row in range(ROWS)],
}


class MentionsData(nn.Linear):
    def forward(self, x):
        return x @ self.weight.data.T


class Lookup(nn.Linear):
    def forward(self, x):
        return super().forward(x) + self.data[0, 0]


class MayRead(nn.Linear):
    def forward(self, x):
        return super().forward(x) + first(self)


def first(owner):
    return owner.data[0, 0]


def sent_bytes(folder, model, data):
    model.data = data
    save(folder, model, Inputs((torch.ones(2, 4),)), Options())
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "make", [lambda: MentionsData(4, 2), lambda: nn.Sequential(nn.Linear(4, 2))]
)
def test_data_that_forward_cannot_read_stays_behind(tmp_path, caplog, make, kind):
    assert sent_bytes(tmp_path, make(), KINDS[kind]()) < ROWS
    assert not caplog.messages


def test_a_table_that_forward_reads_travels_without_a_word(tmp_path, caplog):
    assert sent_bytes(tmp_path, Lookup(4, 2), KINDS["tensor"]()) > 16 * ROWS
    assert not caplog.messages


def test_data_that_forward_may_read_travels_with_its_name_and_size(tmp_path, caplog):
    assert sent_bytes(tmp_path, MayRead(4, 2), KINDS["tensor"]()) > 16 * ROWS
    assert "MayRead.data (2,097,152 bytes)" in caplog.text
