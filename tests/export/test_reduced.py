import onnx
import pytest
import torch
from torch import nn

from offramp_export.formats import attempts
from offramp_export.formats.onnx import reduced
from tests.export.cases.case import Head, Stack
from tests.export.generate.models import tiny
from tests.export.harness import assert_matches, eager, export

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

    assert (entry["route"], entry["rejected_routes"]) == ("dynamic", [])
    assert entry["relative_error"] < 0.03


@pytest.mark.parametrize(("unused", "route"), [(32, "blocks"), (1, "weights-only")])
def test_an_outlier_costs_integer_products_only_if_its_own_block_matters(tmp_path, unused, route):
    torch.manual_seed(0)
    model = Stack(nn.Linear(32, 64), nn.Linear(64, 32))
    model.layers[0].bias.data[0] = 1000
    model.layers[1].weight.data[:, :unused] = 0
    outcome = export(tmp_path, model, torch.randn(2, 3, 32), formats=("onnx-int8",))

    assert next(iter(outcome.entry("onnx-int8")["latency_ms_by_route"])) == route


def test_samples_calibrate_a_static_route_that_others_judge(apart, tmp_path):
    model = Stack(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 3))
    batch = torch.rand(16, 4, 32)

    def outcome():
        return apart.export_watched(tmp_path, model, lambda: model(batch), formats=["onnx-int8"])

    assert "static" in outcome().entry("onnx-int8")["latency_ms_by_route"]
    batch[1::2] *= 50  # Only the rows that are held out leave the calibrated range.
    rejected = outcome().entry("onnx-int8")["rejected_routes"]
    assert "static" in [each["route"] for each in rejected]


def test_the_fastest_route_wins_and_a_slow_winner_is_warned_of(tmp_path, monkeypatch):
    races = iter([(9, 9), (4, 9), (6, 4), (3.9, 4)])
    monkeypatch.setattr(attempts, "latencies_ms", lambda _: next(races))
    monkeypatch.setattr(reduced, "latencies_ms", lambda _: (4, 2))
    outcome = export(tmp_path, nn.Linear(64, 64), torch.randn(2, 3, 64), formats=("onnx-int8",))

    assert outcome.entry("onnx-int8")["route"] == "dynamic-matmul"
    assert b"MatMulInteger" in outcome.path("onnx-int8").read_bytes()
    assert "slower than float32" in outcome.report.warnings[0]

    # The run's next job would fail at a race, since no time is left to give.
    model, x = nn.Linear(64, 64), torch.randn(2, 3, 64)
    later = export(tmp_path, model, x, formats=("onnx-int8",), after=outcome)
    assert later.entry("onnx-int8")["route"] == "dynamic-matmul"


@pytest.mark.parametrize(
    ("test", "code"),
    [
        (lambda ours, theirs: ours["output"].shape == theirs["output"].shape, None),
        (lambda ours, theirs: ours["output"].equal(theirs["output"]), "precision_lost"),
        (lambda ours, theirs: (ours["output"] - theirs["output"]).abs().max(), "bad_options"),
        (lambda ours, theirs: ours["logits"].any(), "bad_options"),
    ],
    ids=["lenient", "strict", "a number", "raises"],
)
def test_the_users_own_test_decides_on_a_reduced_file(tmp_path, test, code):
    torch.manual_seed(0)
    model = Stack(nn.Linear(32, 64), nn.Linear(64, 32))
    model.layers[0].bias.data[0], model.layers[1].weight.data[:, :32] = 1000, 0
    options = {"formats": ("onnx-int8",), "accept_reduced": test}
    outcome = export(tmp_path, model, torch.randn(2, 3, 32), **options)

    assert outcome.code == code
    assert code or outcome.entry("onnx-int8")["rejected_routes"] == []


def test_a_model_that_overflows_float16_is_refused(tmp_path):
    class Large(Head):
        def forward(self, x):
            return self.head(x.exp().square())

    outcome = export(tmp_path, Large(), 8 + torch.rand(3, 6), formats=("onnx", "onnx-fp16"))

    assert outcome.code == "precision_lost"


def test_a_norm_of_large_activations_stays_in_float32(tmp_path):
    class Norm(Head):
        def forward(self, x):
            return self.head(x * x.pow(2).mean(-1, keepdim=True).rsqrt())

    outcome = export(tmp_path, Norm(), 1000 * torch.randn(3, 6), formats=("onnx-fp16",))

    graph = onnx.shape_inference.infer_shapes(onnx.load(outcome.path("onnx-fp16"))).graph
    (square,) = (node.output[0] for node in graph.node if node.op_type == "Pow")
    assert [node.op_type for node in graph.node if square in node.input] == ["ReduceMean"]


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


@pytest.mark.parametrize("format", ["onnx-fp16", "onnx-int8"])
def test_sums_along_a_dynamic_axis_and_the_check_for_nan_survive(tmp_path, format):
    class Pools(Head):
        def forward(self, x):
            x = nn.functional.interpolate(x.mT, scale_factor=0.7).mT
            return self.head(x - x.mean(1, keepdim=True)).sigmoid().cumsum(1)

    model, axes = Pools(), {"x": {1: "length"}}
    outcome = export(tmp_path, model, torch.randn(2, 30, 6), dynamic_axes=axes, formats=(format,))

    for length in (7, 90, 5001):
        assert_matches(outcome.open(format), model, torch.randn(2, length, 6), tolerance=2e-2)
    with pytest.raises(Exception, match="x must not hold NaN"):
        outcome.open(format)(torch.full((2, 7, 6), torch.nan))


def test_a_language_model_is_judged_by_the_tokens_that_it_would_choose(tmp_path):
    """Larger logits have the same relative error, and a softmax makes more of it."""

    def outcome(gain):
        model = tiny("Llama", num_hidden_layers=1, initializer_range=0.05)
        model.lm_head.weight.data *= gain
        ids = torch.randint(3, 99, (2, 40), generator=torch.Generator().manual_seed(0))
        return export(tmp_path, model, ids, formats=("onnx-int4",))

    assert outcome(1).entry("onnx-int4")["kl_divergence"] < 0.01
    refused = outcome(300)
    assert (refused.code, "its KL divergence" in refused.message) == ("precision_lost", True)
