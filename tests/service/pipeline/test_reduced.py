import pytest
import torch
from torch import nn

from tests.service.pipeline.cases.case import Head, Stack
from tests.service.pipeline.harness import assert_matches, eager, export

pytestmark = pytest.mark.filterwarnings("ignore")


def test_reduced_formats_are_smaller_close_and_measured_beside_float32(tmp_path):
    torch.manual_seed(0)
    convolution = (nn.Conv1d(4, 32, 3), nn.BatchNorm1d(32), nn.ReLU())
    model = Stack(*convolution, nn.Linear(62, 256), nn.GELU(), nn.Linear(256, 256))
    formats = {"onnx-fp16": (0.55, 0.01), "onnx-int8": (0.35, 0.1)}
    outcome = export(tmp_path, model, torch.randn(2, 4, 64), dynamic_axes="n", formats=(*formats,))

    assert outcome.report.artifacts == ("model.fp16.onnx", "model.int8.onnx")
    x = torch.randn(5, 4, 64)
    (expected,) = eager(model, x)
    for format, (share, tolerance) in formats.items():
        entry = outcome.entry(format)
        assert entry["size"] == outcome.path(format).stat().st_size < share * entry["float32_size"]
        assert 0 < entry["relative_error"] <= entry["tolerance"] == tolerance
        assert min(entry["latency_ms"], entry["float32_latency_ms"]) > 0
        assert (outcome.open(format)(x)[0] - expected).norm() < tolerance * expected.norm()


def test_a_plain_network_gets_integer_products_on_any_processor(tmp_path):
    model = Stack(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    entry = export(tmp_path, model, torch.randn(4, 64), formats=("onnx-int8",)).entry("onnx-int8")

    assert entry["route"] == "dynamic"
    assert entry["relative_error"] < 0.03


@pytest.mark.parametrize(("unused", "route"), [(32, "blocks"), (1, "weights-only")])
def test_an_outlier_costs_integer_products_only_if_its_own_block_matters(tmp_path, unused, route):
    torch.manual_seed(0)
    model = Stack(nn.Linear(32, 64), nn.Linear(64, 32))
    model.layers[0].bias.data[0] = 1000
    model.layers[1].weight.data[:, :unused] = 0
    outcome = export(tmp_path, model, torch.randn(2, 3, 32), formats=("onnx-int8",))

    assert outcome.entry("onnx-int8")["route"] == route


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    class Large(Head):
        def forward(self, x):
            return self.head(x.exp().square())

    outcome = export(tmp_path, Large(), 8 + torch.rand(3, 6), formats=("onnx", "onnx-fp16"))

    assert outcome.code == "precision_lost"


def test_float16_picks_the_same_pixels_as_float32(tmp_path):
    resizes = nn.Upsample(scale_factor=0.7, mode="linear"), nn.Upsample(size=64)
    model, axes = Stack(nn.Conv1d(2, 2, 1), *resizes), {"x": {2: "length"}}
    outcome = export(
        tmp_path, model, torch.randn(1, 2, 32), dynamic_axes=axes, formats=("onnx-fp16",)
    )

    assert outcome.entry("onnx-fp16")["route"] == "all"
    run = outcome.open("onnx-fp16")
    for length in (*range(20, 200), 5001):
        assert_matches(run, model, torch.randn(1, 2, length), tolerance=1e-2)
