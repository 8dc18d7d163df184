"""Validation can fail: each kind of damage to an artifact is caught."""

import math
from pathlib import Path

import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from offramp.snapshot.options import Axis
from offramp.snapshot.rebuild.absent import left_module
from offramp_export.formats.onnx import convert
from offramp_export.formats.onnx.graph import Graph
from offramp_export.model.signature import Signature, TensorSpec
from offramp_export.reference import sizes
from offramp_export.reference.compare import AverageTolerance, Tolerance
from offramp_export.reference.sizes import LARGE, SizePlanner
from offramp_export.trace import scripted
from offramp_export.workspace import DISK_FULL
from tests.export.cases.case import BATCH, Head
from tests.export.harness import export

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 18).reshape(3, 6)


class TwoOutputs(Head):
    def forward(self, x):
        logits = self.head(x)
        return logits, logits.tanh() / x.shape[0]


def change_bias(amount):
    def damage(graph):
        bias = next(tensor for tensor in graph.initializer if tensor.name == "head.bias")
        values = numpy_helper.to_array(bias).copy()
        values[1] += amount
        bias.CopyFrom(numpy_helper.from_array(values, bias.name))

    return damage


def swap_outputs(graph):
    swap = {"output_0": "output_1", "output_1": "output_0"}
    for node in graph.node:
        node.input[:] = [swap.get(name, name) for name in node.input]
        node.output[:] = [swap.get(name, name) for name in node.output]


def bake_in_batch_size(graph):
    for node in graph.node:
        if node.op_type == "Shape":
            node.CopyFrom(helper.make_node("Constant", [], node.output, value_ints=list(X.shape)))


@pytest.fixture
def damaged(tmp_path, monkeypatch):
    """Exports by the quickest route, and damages the file before it is validated."""
    write = Graph.write
    monkeypatch.setattr(convert, "ROUTES", {"trace": convert.ROUTES["trace"]})

    def run(damage, **options):
        def write_and_damage(graph, path, *rest):
            write(graph, path, *rest)
            model = onnx.load(path)
            damage(model.graph)
            onnx.save(model, path)

        monkeypatch.setattr(Graph, "write", write_and_damage)
        torch.manual_seed(0)
        return export(tmp_path, TwoOutputs(), X, dynamic_axes=BATCH, **options)

    return run


def test_an_undamaged_file_passes(damaged):
    assert damaged(lambda graph: None).entry()["tolerance_used"] < 0.1


@pytest.mark.parametrize(
    ("damage", "mention"),
    [
        (change_bias(1e-3), "the example: the output 'output_0'"),
        (change_bias(math.nan), "is nan"),
        (swap_outputs, "the example"),
        (bake_in_batch_size, "the probe 'batch=1'"),
    ],
)
def test_a_damaged_file_is_refused(damaged, damage, mention):
    outcome = damaged(damage)

    assert (outcome.code, outcome.report.stage) == ("mismatch", "validate")
    assert mention in outcome.message
    assert not list(outcome.workspace.output.glob("model.*"))


def test_the_users_tolerances_replace_the_defaults(damaged):
    assert damaged(change_bias(1e-3), atol=1e-2).code is None
    assert damaged(change_bias(1e-5), atol=1e-9, rtol=0).code == "mismatch"


def test_an_artifact_that_answers_a_forbidden_shape_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scripted, "_guards", lambda *_: [])
    outcome = export(tmp_path, Head(), X, formats=("torchscript",))

    assert "size 4 on axis 0 of 'x', which it must reject" in outcome.message


@pytest.mark.parametrize(
    ("expected", "actual", "passes"),
    [
        ([1e6, 1.0], [1e6 + 10, 1.0001], True),
        ([1e6, 1.0], [1e6, 2.0], False),
        ([1e-6, 2e-6], [1.1e-6, 2e-6], False),
        ([-1e9, 1.0], [-1e9, 1.01], False),
        ([-math.inf, 1.0], [-math.inf, 1.0], True),
        ([-math.inf, 1.0], [-3e38, 1.0], False),
        ([1.0, 1.0], [1.0, math.inf], False),
        ([math.nan, 1.0], [5.0, 1.0], True),
        ([0.0, 0.0], [0.0, 0.0], True),
        ([2**60, 1], [2**60 + 1, 1], False),
        ([1, 1], [1.0, 1.0], False),
        ([[1.0], [1.0]], [1.0, 1.0], False),
    ],
)
def test_the_tolerance_follows_the_outputs_scale(expected, actual, passes):
    difference = Tolerance(1e-4).compare(torch.tensor(expected), torch.tensor(actual))

    assert difference.passes == passes


@pytest.mark.parametrize("precision", [1e-4, 5e-3, 5e-2])
@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((1, 5), 1), ((2, 30, 5), 2), ((2, 5, 300), 1)]
)
def test_scores_are_judged_apart_from_the_pixels_beside_them(precision, shape, axis):
    expected = 100 + 500 * torch.rand(shape)
    scores = expected.select(axis, 4).uniform_(0.7, 1)
    rounded, inverted = expected * (1 + precision / 2), expected.clone()
    inverted.select(axis, 4).copy_(1 - scores)

    assert Tolerance(precision).compare(expected, rounded).passes
    assert not Tolerance(precision).compare(expected, inverted).passes


@pytest.mark.parametrize("shape", [(10,), (1, 10), (1, 1000), (8, 10)])
@pytest.mark.parametrize("scale", [1, 10, 30])
def test_a_logit_that_is_small_by_chance_may_err_as_much_as_the_others(shape, scale):
    for expected in scale * torch.randn(100, *shape):
        on_a_gpu = expected + 3e-4 * scale * torch.randn(shape)
        assert Tolerance(5e-3).compare(expected, on_a_gpu).passes
        assert AverageTolerance(0.1).compare(expected, expected + 0.03 * scale).passes


@pytest.mark.parametrize("share", [0.01, 0.1])
def test_a_reduced_file_may_not_spoil_the_scores_beside_the_pixels(share):
    expected = 100 + 500 * torch.rand(2, 30, 5)
    scores = expected[..., 4].uniform_(0.7, 1)
    inverted = torch.cat([expected[..., :4], 1 - scores[..., None]], -1)

    assert AverageTolerance(share).compare(expected, expected * (1 + share / 2)).passes
    assert not AverageTolerance(share).compare(expected, inverted).passes


def test_the_probes_of_a_large_model_cost_less_than_its_example():
    axes = {name: Axis(name) for name in ("batch", "length")}
    signature = Signature((TensorSpec("x", torch.int64, ("batch", "length")),), axes)
    planner = SizePlanner(signature, {"batch": 16, "length": 512}, work=50 * LARGE)

    probes = [choice[0] for choice in planner.choices(next(planner.bases())) if choice]

    assert sum(map(planner.cost, probes)) < planner.work / 4
    for axis, size in planner.example.items():
        assert min(probe[axis] for probe in probes) == 1
        assert max(probe[axis] for probe in probes) > size


def test_a_branch_at_millions_of_samples_is_not_frozen(tmp_path):
    class Long(torch.nn.Module):
        def forward(self, x):
            return x.amax(1) * 2 if x.shape[1] > 1_500_000 else x.amax(1)

    outcome = export(tmp_path, Long(), X, dynamic_axes={"x": {1: "samples"}})
    assert outcome.open()(torch.ones(3, 1_600_000))[0].tolist() == [2, 2, 2]


def test_a_branch_on_two_axes_that_is_too_costly_to_probe_bounds_both(tmp_path, monkeypatch):
    class Area(torch.nn.Module):
        def forward(self, x):
            return x.sum() * 2 if x.shape[0] * x.shape[1] > 100 * 100 else x.sum()

    for budget in ("ROUTINE", "WIDE", "LARGE", "BOUNDARY"):
        monkeypatch.setattr(sizes, budget, 100)
    outcome = export(tmp_path, Area(), torch.ones(8, 8), dynamic_axes={"x": {0: "h", 1: "w"}})
    assert "'h' exceeds 100 or 'w' exceeds 100" in outcome.report.warnings[0]
    assert outcome.open()(torch.ones(100, 100))[0] == 10_000
    with pytest.raises(Exception, match="must be at most 100"):
        outcome.open()(torch.ones(101, 101))


def test_a_full_disk_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "write", lambda *_: Path("/dev/full").write_bytes(b"weights"))
    assert export(tmp_path, Head(), X, formats=None).code == DISK_FULL


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_missing_child_on_a_branch_that_no_probe_takes_is_refused(tmp_path, format):
    class Rarely(Head):
        def forward(self, x):
            if x.abs().max() > 1e9:
                x = self.gone(x)
            return self.head(x)

    model = Rarely()
    model.gone = left_module("a child")

    assert export(tmp_path, model, X, formats=(format,)).code == "value_dependent_branch"
