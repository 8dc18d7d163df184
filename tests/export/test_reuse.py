"""A run converts once. Later jobs bind their weights into that graph, unless it could be stale."""

import copy
import operator
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import offramp_export
from offramp_export import api as export_module
from offramp_export.cache import key
from offramp_export.cache.proved import SHARES
from offramp_export.formats.onnx import convert, float32, graph
from tests.export.cases.case import BATCH
from tests.export.harness import assert_matches, export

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
    assert (second.report.graph_reused, second.entry()["reused"]) == (True, True)
    assert second.entry()["route"] == "dynamo"
    assert_matches(second.open(), model, torch.randn(5, 6))


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_a_kept_graph_holds_no_weights_and_takes_any(tmp_path, format):
    def build():
        layers = torch.nn.Embedding(10_000, 8), torch.nn.Linear(8, 10_000)
        layers[1].weight = layers[0].weight
        return torch.nn.Sequential(*layers)

    ids, options = torch.arange(3), {"formats": (format,), "dynamic_axes": "batch"}
    first, model = export(tmp_path, build(), ids, **options), build()
    second = export(tmp_path, model, ids, after=first, **options)

    assert sum(path.stat().st_size for path in first.workspace.new_graph.iterdir()) < 20_000
    assert (second.report.graph_reused, second.report.graph_keys) == (True, ())
    assert_matches(second.open(format), model, torch.arange(9990, 10_000))
    assert second.path(format).stat().st_size < 1.01 * first.path(format).stat().st_size


def test_weights_beside_the_graph_are_packed_only_in_the_job_that_converts(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "PROTOBUF_LIMIT", 0)
    opened = mock.Mock(wraps=float32.open_session)
    monkeypatch.setattr(float32, "open_session", opened)
    first, model = export(tmp_path, torch.nn.Linear(6, 99), X), torch.nn.Linear(6, 99)
    second = export(tmp_path, model, X, after=first)

    assert "model.onnx.data" in second.report.artifacts
    *converting, reusing = (call.kwargs["lean"] for call in opened.call_args_list)
    assert (set(converting), reusing) == ({False}, True)
    assert [job.entry()["checked_packed"] for job in (first, second)] == [True, False]
    assert_matches(second.open(), model, X * 2)


class Reaching(torch.nn.Module):
    """No probe draws the last row, which it also reads in ways that a tracer may freeze."""

    def __init__(self, read):
        super().__init__()
        self.table, self.read = torch.nn.Embedding(30_000, 2), read
        self.plain = torch.randn(30_000, 2)

    def forward(self, x):
        return self.table(x) + self.read(self)[x]


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
@pytest.mark.parametrize(
    "read",
    [
        lambda m: m.plain,
        lambda m: m.table.weight.detach(),
        lambda m: m.table.weight.data,
        lambda m: (m.table.weight * 2).data,
        lambda m: torch.tensor(m.table.weight),
        lambda m: m.plain.new_tensor(m.table.weight),
        lambda m: torch.nn.Parameter(m.table.weight),
        lambda m: copy.deepcopy(m.table.weight),
    ],
)
def test_a_tensor_that_a_graph_froze_is_never_stale(tmp_path, format, read):
    model, ids = Reaching(read), torch.arange(3)
    first = export(tmp_path, model, ids, formats=(format,))
    model.table.weight.data[-2] += 1
    model.plain[-2] += 1
    second = export(tmp_path, model, ids, formats=(format,), after=first)

    assert second.code == first.code
    if second.code is None or format != "pt2":  # torch.export cannot follow all of them.
        assert_matches(second.open(format), model, torch.arange(29_997, 30_000))


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gate = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return self.head(x) + self.gate * (x.cumsum(1) if x.shape[1] <= 40 else x.cumsum(-2))


def later_jobs(folder, model, turns):
    x, axes = torch.randn(2, 6, 4), {"x": {0: "batch", 1: "length"}}
    outcomes = [export(folder, Adapted(), x, dynamic_axes=axes)]
    for turn in turns:
        outcomes.append(export(folder, model, x, dynamic_axes=axes, after=outcomes[0], turn=turn))
    return outcomes


def test_later_jobs_take_turns_at_the_sizes_and_say_which_job_checked_the_rest(tmp_path):
    first, *later = later_jobs(tmp_path, Adapted(), range(7, 7 + SHARES))
    every = set(first.details["probes"])

    assert set().union(*(each.details["probes"] for each in later)) == every
    for outcome in later:
        here, earlier = set(outcome.details["probes"]), outcome.entry()["checked_earlier"]
        assert (earlier["job_id"], set(earlier["probes"])) == ("job-0", every - here)
        assert {name for name in every if "=" not in name} | {"batch=2, length=41"} <= here


def test_every_size_is_probed_again_once_a_weight_that_was_zero_counts(tmp_path):
    model = Adapted()
    model.gate.data += 0.01
    first, second = later_jobs(tmp_path, model, [0])

    assert set(second.details["probes"]) == set(first.details["probes"])
    assert (second.report.graph_reused, second.report.graph_keys) == (True, first.report.graph_keys)


class Normalised(torch.nn.Module):
    def forward(self, x, **options):
        return x / x.abs().max().item()


def test_a_format_that_was_left_out_is_not_tried_again(tmp_path, capsys):
    first = export(tmp_path, Normalised(), X, formats=None)
    assert "torchscript: rejected" in capsys.readouterr().out
    second = export(tmp_path, Normalised(), X, formats=None, after=first)

    assert "torchscript: rejected" not in capsys.readouterr().out
    assert (second.report.graph_reused, second.report.artifacts) == (True, ("model.onnx",))
    assert second.report.warnings == first.report.warnings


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
    assert export(tmp_path, build(), X).report.graph_keys == first.report.graph_keys

    scope = {"model": build(), "net": sys.modules["net"], "args": (X,), "options": {}}
    scope |= {"build": build, "monkeypatch": monkeypatch, "export_module": export_module}
    exec(statement, globals(), scope)
    second = export(tmp_path, scope["model"], *scope["args"], **scope["options"])

    assert second.report.graph_keys not in ((), first.report.graph_keys)


def test_a_weight_that_python_reads_turns_reuse_off(tmp_path, build, quick):
    source = SOURCE.replace("* self.gain", "* float(self.gain)").replace("x - self.centre", "x")
    first = export(tmp_path, build(source), X)
    model = build(source)
    model.gain += 1
    second = export(tmp_path, model, X, after=first)

    assert (first.report.graph_keys, second.report.graph_reused) == ((), False)
    assert_matches(second.open(), model, X)


def test_a_reused_graph_that_fails_validation_is_converted_afresh(tmp_path, build, quick):
    source = SOURCE.replace("x - self.centre", "x")
    first = export(tmp_path, build(source), X)
    other = export(tmp_path, build(source.replace("+ SHIFT", "- SHIFT")), X)
    for path in other.workspace.new_graph.iterdir():
        shutil.copy(path, first.workspace.new_graph / f"{first.report.graph_keys[0]}{path.suffix}")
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


@pytest.mark.parametrize("suffix", [".graph", ".json"])
@pytest.mark.parametrize("content", [b"", b"\xff damaged"])
def test_a_damaged_graph_only_costs_a_conversion(tmp_path, build, quick, suffix, content):
    first = export(tmp_path, build(), X)
    (first.workspace.new_graph / f"{first.report.graph_keys[0]}{suffix}").write_bytes(content)
    second = export(tmp_path, build(), X, after=first)

    assert (second.code, second.report.graph_reused) == (None, False)


def test_a_change_to_the_converter_reaches_the_graphs_and_axes_that_a_run_has(
    tmp_path, monkeypatch
):
    model, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
    first = export(tmp_path, model, x, dynamic_axes="auto")
    assert export(tmp_path, model, x, dynamic_axes="auto", after=first).report.graph_reused

    source = tmp_path / "offramp_export"
    shutil.copytree(Path(offramp_export.__file__).parent, source)
    monkeypatch.setattr(offramp_export, "__file__", source / "__init__.py")
    with (source / "formats/onnx/translations/special.py").open("a") as file:
        file.write("# A fix.")
    monkeypatch.setattr(key, "CONVERTER", key._source_digest())
    assert not export(tmp_path, model, x, dynamic_axes="auto", after=first).report.graph_reused
