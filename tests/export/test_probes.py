"""Probes leave the model as they found it, and give a model that selects something to select."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from offramp.snapshot.options import Axis
from offramp_export.formats.onnx.graph import Graph
from offramp_export.model.state import State
from offramp_export.reference import sizes, values
from tests.export.cases.case import BATCH, IMAGE, Head
from tests.export.cases.decisions import Anchors, NothingDetectedYet
from tests.export.harness import assert_matches, export

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = ("torchscript",)
GRIDS = {}


class Memo:
    def __init__(self):
        self.length = 0


class Hoarder(nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(2))
        self.register_buffer("scales", torch.ones(2))
        self.swapped, self.memo, self.history = torch.zeros(2), Memo(), []

    def forward(self, x):
        self.table, self.added, self.child = x, x, nn.ReLU()
        self.scales.mul_(2)
        self.swapped.data = x
        self.memo.length = len(x)
        self.history.append(x)
        Hoarder.shared = GRIDS[len(x)] = x


def test_a_call_is_undone_wherever_the_model_keeps_things():
    model = Hoarder()
    table = model.table
    with State(model) as state:
        model(torch.ones(5))
        assert set(state.replaced()) == {"table", "added", "history", "Hoarder.shared", "GRIDS"}

    assert model.table is table
    assert (model.scales.tolist(), model.swapped.tolist()) == ([1, 1], [0, 0])
    assert (model.memo.length, model.history, Hoarder.shared, GRIDS) == (0, [], None, {})
    assert not {"added", "child"} & set(dir(model))


class Table(Head):
    """NumPy makes the table, so no trace can make it anew."""

    def __init__(self):
        super().__init__()
        self.table = torch.zeros(0)

    def forward(self, x, **options):
        if len(self.table) < x.shape[0]:
            self.table = torch.from_numpy(np.sin(np.arange(len(x), dtype=np.float32)))
        return self.head(x + self.table[: x.shape[0], None])


def test_probes_do_not_enlarge_a_table(tmp_path):
    model = Table()
    outcome = export(tmp_path, model, torch.randn(8, 6), dynamic_axes=BATCH, formats=SCRIPT)

    assert "where it renews its cache in 'table'" in outcome.message
    assert len(model.table) == 8


def test_a_table_is_filled_up_to_the_axis_maximum(tmp_path):
    model, axes = Table(), {"x": {0: Axis("batch", max=50)}}
    outcome = export(tmp_path, model, torch.randn(8, 6), dynamic_axes=axes, formats=None)

    for format in ("onnx", "torchscript"):
        assert_matches(outcome.open(format), model, torch.randn(49, 6))


class AnchorsFromNumbers(Anchors):
    def grid(self, height, width):
        return super().grid(int(height), int(width))


@pytest.mark.parametrize("format", ["onnx", "torchscript"])
def test_a_cache_that_no_graph_can_renew_is_blamed_with_its_axis(tmp_path, format):
    def outcome(axes):
        x = torch.randn(2, 1, 8, 8)
        return export(tmp_path, AnchorsFromNumbers(), x, dynamic_axes=axes, formats=(format,))

    refusal = outcome(IMAGE).message
    assert "size of 'height' (decisions.py" in refusal
    assert "where it renews its cache in 'anchors'" in refusal
    assert_matches(outcome(BATCH).open(format), Anchors(), torch.randn(5, 1, 8, 8))


class DetectsOneInput(Head):
    def forward(self, x):
        return self.head(x)[x[:, 0] == 42]


def test_a_model_whose_example_selects_nothing_is_validated_on_what_it_does_select(
    tmp_path, monkeypatch
):
    write = Graph.write

    def write_wrong_weights(graph, path, beside, tensors, labels):
        weight = tensors["head.weight"].clone()
        weight[0] += 1  # It changes what is returned, and not what is selected.
        write(graph, path, beside, {**tensors, "head.weight": weight}, labels)

    monkeypatch.setattr(Graph, "write", write_wrong_weights)
    outcome = export(tmp_path, NothingDetectedYet(), torch.randn(8, 6) / 10, dynamic_axes=BATCH)

    assert outcome.code == "mismatch"


def test_a_model_that_never_selects_anything_is_refused_until_it_is_given_an_input(tmp_path):
    model, x, found = DetectsOneInput(), torch.randn(3, 6), torch.full((3, 6), 42.0)
    refused = export(tmp_path, model, x, formats=SCRIPT)
    cured = export(tmp_path, model, x, formats=SCRIPT, check_inputs=[((found,), {})])

    assert refused.code == "bad_outputs"
    assert "check_inputs" in refused.message
    assert_matches(cured.open("torchscript"), model, found + torch.eye(3, 6))


def test_an_output_that_stays_empty_beside_others_is_reported(tmp_path):
    class WithCount(DetectsOneInput):
        def forward(self, x):
            return {"boxes": super().forward(x), "peak": x.max()}

    outcome = export(tmp_path, WithCount(), torch.randn(3, 6), formats=SCRIPT)

    assert "leave 'boxes' empty" in outcome.report.warnings[0]


def test_a_model_that_reduces_a_large_input_at_once_gets_no_huge_probe(tmp_path, monkeypatch):
    resized = values.resized

    def resized_within_reason(template, spec, before, after):
        assert math.prod(spec.shape_at(after)) <= 2 * sizes.WIDE
        return resized(template, spec, before, after)

    monkeypatch.setattr(values, "resized", resized_within_reason)
    model, x = nn.Sequential(nn.AdaptiveMaxPool1d(1), nn.Linear(1, 1)), torch.randn(2, 100_000)
    axes = {"input": {0: "batch", 1: "length"}}

    assert export(tmp_path, model, x, dynamic_axes=axes, formats=SCRIPT).code is None
