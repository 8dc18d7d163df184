"""A run converts once. Later jobs bind their weights into that graph, unless it could be stale."""

import operator
import shutil
import sys
import types
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_service.pipeline import export as export_module
from offramp_service.pipeline.formats.onnx import convert
from tests.service.pipeline.cases.case import BATCH
from tests.service.pipeline.harness import assert_matches, export

pytestmark = pytest.mark.filterwarnings("ignore")

X = torch.linspace(-1, 1, 18).reshape(3, 6)
SOURCE = """
import torch

STEP, SHIFT, TABLE = 0, 0.5, torch.arange(4.0)

def activate(x, slope=0.1):
    return torch.nn.functional.leaky_relu(x, slope)

def rarely(x):
    return x * 2

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm = torch.nn.Linear(6, 4), torch.nn.BatchNorm1d(4)
        self.register_buffer("gain", torch.tensor(1.0))
        self.centre = torch.randn(6)
        self.temperature, self.limits = 1.0, {"rows": 10**10}
        self.step, self.history, self.calls = 0, [], 0

    def forward(self, x, flip=False):
        import settings
        self.calls += 1
        y = activate(self.norm(self.head(x - self.centre))) * self.gain
        if x.shape[0] > self.limits["rows"]:
            y = rarely(y)
        return (-y if flip else y) / self.temperature + SHIFT + TABLE * settings.SCALE

    def training_step(self):
        return STEP + self.step + len(self.history)
"""


@pytest.fixture
def build(monkeypatch):
    """Builds the model afresh from source, with new weights, as each job's process does."""

    def run(source=SOURCE):
        for name, text in {"settings": "SCALE = 1", "net": source}.items():
            module = types.ModuleType(name)
            monkeypatch.setitem(sys.modules, name, module)
            exec(compile(text, f"/home/user/{name}.py", "exec"), vars(module))
        return module.Net()

    return run


@pytest.fixture
def quick(monkeypatch):
    """The key does not depend on the route."""
    monkeypatch.setattr(convert, "ROUTES", {"trace": convert.ROUTES["trace"]})


def test_new_weights_and_training_state_reuse_the_graph(tmp_path, build):
    first = export(tmp_path, build(), X, dynamic_axes=BATCH)
    model = build()
    model.norm.running_mean += 1
    model.step, model.history, model.calls, sys.modules["net"].STEP = 7, [0.3], 70, 7
    second = export(tmp_path, model, X * 2, dynamic_axes=BATCH, after=first)

    assert not first.report.graph_reused
    assert (second.report.graph_reused, second.report.graph_key) == (True, None)
    assert second.entry()["route"] == "dynamo"
    assert second.report.details["probes"] == first.report.details["probes"]
    assert_matches(second.open(), model, torch.randn(5, 6))


def test_a_kept_graph_holds_no_weights(tmp_path):
    outcome = export(tmp_path, torch.nn.Linear(6, 10_000), X)

    assert sum(path.stat().st_size for path in outcome.workspace.new_graph.iterdir()) < 2000


@pytest.mark.parametrize(
    "statement",
    [
        "model.temperature = 1.00001",
        "model.limits['rows'] += 1",
        "model.norm.eps *= 2",
        "model.head.register_forward_hook(lambda *_: None)",
        "model.gain = model.gain.reshape(1)",
        "net.SHIFT += 1e-7",
        "net.TABLE[0] = 1e-9",
        "net.activate.__defaults__ = (0.1000001,)",
        "sys.modules['settings'].SCALE = 1.0000001",
        "model = build(SOURCE.replace('x * 2', 'x * 3'))",
        "model = build(SOURCE.replace('] >', '] >='))",
        "args = (X[:2],)",
        "args = (X, True)",
        "options = {'opset': 18}",
        "monkeypatch.setitem(export_module.VERSIONS, 'onnxscript', '0')",
    ],
)
def test_any_change_that_the_method_can_see_changes_the_key(
    tmp_path, build, quick, monkeypatch, statement
):
    first = export(tmp_path, build(), X)
    assert export(tmp_path, build(), X).report.graph_key == first.report.graph_key

    scope = {"model": build(), "net": sys.modules["net"], "args": (X,), "options": {}}
    scope |= {"build": build, "monkeypatch": monkeypatch, "export_module": export_module}
    exec(statement, globals(), scope)
    second = export(tmp_path, scope["model"], *scope["args"], **scope["options"])

    assert second.report.graph_key not in (None, first.report.graph_key)


def test_a_weight_that_python_reads_turns_reuse_off(tmp_path, build, quick):
    source = SOURCE.replace("* self.gain", "* float(self.gain)").replace("x - self.centre", "x")
    first = export(tmp_path, build(source), X)
    model = build(source)
    model.gain += 1
    second = export(tmp_path, model, X, after=first)

    assert (first.report.graph_key, second.report.graph_reused) == (None, False)
    assert_matches(second.open(), model, X)


def test_a_reused_graph_that_fails_validation_is_converted_afresh(tmp_path, build, quick):
    source = SOURCE.replace("x - self.centre", "x")
    first = export(tmp_path, build(source), X)
    other = export(tmp_path, build(source.replace("+ SHIFT", "- SHIFT")), X)
    for path in other.workspace.new_graph.iterdir():
        shutil.copy(path, first.workspace.new_graph / f"{first.report.graph_key}{path.suffix}")
    model = build(source)
    second = export(tmp_path, model, X, after=first)

    assert not second.report.graph_reused
    assert [lost["route"] for lost in second.entry()["rejected_routes"]] == ["reuse"]
    assert_matches(second.open(), model, X)


class Separators(torch.nn.Module):
    """Reads a setting in each of the ways that Python has. No probe draws these tokens."""

    def __init__(self, values):
        super().__init__()
        self.embed, self.language = torch.nn.Embedding(30000, 2), "en"
        self.plain, self.computed_en, self.listed_en = values[:3]
        self.config = types.SimpleNamespace(token_en=values[3], table={"en": [values[4]]})

    def forward(self, x):
        tokens = [self.plain, getattr(self, f"computed_{self.language}")]
        tokens.append(operator.attrgetter("listed_" + self.language)(self))
        tokens.append(vars(self.config)[f"token_{self.language}"])
        tokens.append(self.config.table[self.language][0])
        for token in tokens:
            x = x * (x != token)
        return self.embed(x)


SETTINGS = st.lists(st.integers(100, 102), min_size=5, max_size=5)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(before=SETTINGS, place=st.integers(0, 4), change=st.sampled_from([1, -1, 0.5]))
def test_the_next_file_follows_a_setting_however_it_is_read(
    tmp_path_factory, before, place, change
):
    after = [value + change * (index == place) for index, value in enumerate(before)]
    folder, example = tmp_path_factory.mktemp("run"), torch.full((2, 3), 2000)
    with mock.patch.object(convert, "ROUTES", {"trace": convert.ROUTES["trace"]}):
        first = export(folder, Separators(before), example)
        for values in (before, after):
            model = Separators(values)
            outcome = export(folder, model, example, after=first)

            assert outcome.report.graph_reused == (values is before)
            assert_matches(outcome.open(), model, torch.arange(98, 104).view(2, 3))


@pytest.mark.parametrize("suffix", [".onnx", ".json"])
@pytest.mark.parametrize("content", [b"", b"\xff damaged"])
def test_a_damaged_graph_only_costs_a_conversion(tmp_path, build, quick, suffix, content):
    first = export(tmp_path, build(), X)
    (first.workspace.new_graph / f"{first.report.graph_key}{suffix}").write_bytes(content)
    second = export(tmp_path, build(), X, after=first)

    assert (second.code, second.report.graph_reused) == (None, False)
