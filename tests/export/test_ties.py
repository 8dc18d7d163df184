"""A weight that several layers use lies in each file once."""

import pytest
import torch
from safetensors.torch import load_model
from torch import nn

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.tensors import load_state_dict
from offramp.snapshot.options import Options
from offramp_export.formats.onnx import reduced, reducing
from tests.export.harness import eager, export
from tests.snapshots import save

pytestmark = pytest.mark.filterwarnings("ignore")

WORDS, WIDTH = 3000, 80


class Language(nn.Module):
    def __init__(self, *, bias=False):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=bias)
        self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids).tanh())


class NextWord(Language):
    def __init__(self):
        super().__init__(bias=True)

    def forward(self, ids):
        return self.head(self.words(ids).mean(1) + self.words(ids[:, 0]))


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(500, 500), nn.Linear(500, 500)
        self.second.weight = self.first.weight

    def forward(self, ids):
        return self.second(self.first((ids[..., None] * torch.arange(500) % 7).float()).tanh())


def test_the_weights_have_it_under_its_first_key(tmp_path):
    save(tmp_path, model := Language(), Inputs(), Options())
    path = tmp_path / "weights.safetensors"
    assert path.stat().st_size < 1.01 * model.head.weight.nbytes
    state = load_state_dict(path)
    assert state["head.weight"] is state["words.weight"]
    load_model(other := Language(), path)
    assert other.head.weight.equal(model.head.weight)


@pytest.mark.parametrize("cls", [Language, NextWord, Twice])
def test_every_format_and_route_has_it_once(tmp_path, monkeypatch, cls):
    torch.manual_seed(0)
    model, ids = cls(), torch.randint(WORDS, (3, 9))
    elements = sum(each.numel() for each in model.parameters())
    save_route, sizes = reducing.save, []

    def measured(proto, path, *rest):
        save_route(proto, path, *rest)
        sizes.append((path.name, path.stat().st_size))

    monkeypatch.setattr(reduced.reducing, "save", measured)
    bytes_each = {"onnx": 4, "torchscript": 4, "onnx-fp16": 2, "onnx-int8": 1.25}
    outcome = export(tmp_path, model, ids[:2, :5], dynamic_axes="auto", formats=(*bytes_each,))
    (expected,) = eager(model, ids)
    for format, size in bytes_each.items():
        name = (path := outcome.path(format)).name
        tried = [path.stat().st_size, *(each for of, each in sizes if of == name)]
        assert max(tried) < 1.2 * size * elements, (format, tried)
        assert (outcome.open(format)(ids)[0] - expected).norm() < 0.05 * expected.norm()
    assert len(outcome.entry("onnx-int8")["latency_ms_by_route"]) == len(reducing.TO_INT8)
