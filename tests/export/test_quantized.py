"""Models that torch's own quantization has converted, captured as a trainer holds them."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

from tests.export.harness import eager

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


class Tagger(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.recurrent, self.head = recurrent, nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.recurrent(x)[0])


def dense():
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 4)
    return nn.Sequential(*layers).eval()


def eagerly(example):
    model = quantization.QuantWrapper(convolutional()).eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    (model := quantization.prepare(model))(example)
    return quantization.convert(model)


def by_fx(example):
    mapping = quantization.get_default_qconfig_mapping("x86")
    (model := quantize_fx.prepare_fx(convolutional(), mapping, (example,)))(example)
    return quantize_fx.convert_fx(model)


def dynamically(make, **options):
    return lambda _: quantization.quantize_dynamic(make(), **options)


MODELS = {
    "dynamic": (dynamically(dense), (6,)),
    "float16": (dynamically(dense, dtype=torch.float16), (6,)),
    "lstm": (dynamically(lambda: Tagger(nn.LSTM(6, 8, batch_first=True))), (5, 6)),
    "gru": (dynamically(lambda: Tagger(nn.GRU(6, 4, 2, bidirectional=True))), (5, 6)),
    "static": (eagerly, (3, 8, 8)),
    "fx": (by_fx, (3, 8, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_file_rounds_as_the_quantized_kernels_do(apart, tmp_path, name):
    convert, shape = MODELS[name]
    model = convert(example := torch.randn(4, *shape))
    outcome = apart.export_once_run(tmp_path, model, example, dynamic_axes="batch")

    assert (outcome.report.failure, outcome.report.proof) == (None, "trainer")
    others = [torch.randn(size, *shape) for size in (1, 2, 3, 5, 7)]
    errors = [(outcome.open()(x)[0] - eager(model, x)[0]).abs().max() for x in others]
    # The last digit moves an activation by a step now and then. Other rounding would always show.
    assert sorted(errors)[len(errors) // 2] < 1e-5


def test_a_later_job_never_keeps_the_packed_weights_of_an_earlier_one(apart, tmp_path):
    example = torch.randn(4, 3, 8, 8)
    first = apart.export(tmp_path, eagerly(example), example)
    later = apart.export(tmp_path, model := eagerly(example), example, after=first)

    torch.testing.assert_close(later.open()(example), eager(model, example), atol=0.02, rtol=0)
