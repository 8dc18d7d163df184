"""Every call of the trainer's shapes the files and is replayed on them, or is accounted for."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from offramp.snapshot.nesting import leaves
from offramp_export.formats.onnx import float32
from offramp_export.formats.onnx.float32 import Onnx
from offramp_export.formats.torchscript import TorchScript
from tests.export.harness import assert_matches, eager, export, recorded_calls
from tests.export.well_known import tiny

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

BOTH = ("onnx", "torchscript")


def call(*args, **kwargs):
    return args, kwargs


def watched(folder, model, *calls, **options):
    options.setdefault("dynamic_axes", "auto")
    return export(folder, model, recorded=recorded_calls(model, calls), **options)


def fates(outcome, format="onnx"):
    assert outcome.report.failure is None, outcome.report.failure
    found = (each for each in outcome.report.manifest.calls if each.format == format)
    return sorted((each.outcome, each.against) for each in found)


def assert_proved(outcome, count):
    assert fates(outcome) == [("matched", "trainer")] * count
    assert (outcome.report.proof, outcome.entry()["proof"]) == ("trainer", "trainer")
    assert [each for each in outcome.report.warnings if "NaN" not in each] == []


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.head, self.classes, self.function = nn.Linear(4, 3), nn.Embedding(5, 3), forward

    def forward(self, x, extra=None, *, labels=None):
        return self.function(self, self.head(x), extra, labels)


def rows(count):
    return torch.randn(count, 4)


class Stream(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(4, 6, batch_first=True)

    def forward(self, x, state=None):
        return self.rnn(x, state)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_state_that_only_later_calls_have_is_an_input(tmp_path, kind):
    def state(batch):
        return torch.randn(1, batch, 6) if kind is nn.GRU else (*torch.randn(2, 1, batch, 6),)

    model = Stream(kind)
    calls = [call(torch.randn(4, 5, 4), None), call(torch.randn(4, 6, 4), state(4))]
    outcome = watched(tmp_path, model, *calls, call(torch.randn(3, 5, 4), state=state(3)))
    assert_proved(outcome, 3)
    assert any("all 0" in each.note for each in outcome.report.manifest.calls)
    assert_matches(outcome.open(), model, torch.randn(2, 20, 4), state(2))


def test_an_input_that_comes_after_a_hundred_batches_is_still_recorded(tmp_path):
    model = Net(lambda net, y, mask, _: y if mask is None else y * mask)
    calls = [call(rows(2 + index % 7)) for index in range(100)]
    calls.insert(77, call(rows(3), torch.rand(3, 1)))
    outcome = watched(tmp_path, model, *calls)
    assert_proved(outcome, 4)
    assert_matches(outcome.open(), model, rows(5), torch.rand(5, 1))


class Keyed(nn.Module):
    def forward(self, batch):
        return batch["x"] * batch.get("gain", 1) + batch.get("offset", 0)


def test_inputs_that_no_single_call_has_together_are_all_in_the_file(tmp_path):
    calls = call({"x": rows(2), "gain": rows(2)}), call({"x": rows(3), "offset": rows(3)})
    outcome = watched(tmp_path, Keyed(), *calls)
    assert outcome.names("inputs") == ["batch.x", "batch.gain", "batch.offset"]
    assert_proved(outcome, 2)
    assert_matches(outcome.open(), Keyed(), {"x": rows(5), "gain": rows(5), "offset": rows(5)})


def test_inputs_that_exclude_each_other_are_refused(tmp_path):
    model = tiny("google-bert/bert-base-uncased")
    embeds = torch.randn(2, 5, model.config.hidden_size)
    calls = call(input_ids=torch.randint(99, (2, 5))), call(inputs_embeds=embeds)
    outcome = watched(tmp_path, model, *calls)
    assert (outcome.code, "inputs_embeds" in outcome.message) == ("bad_inputs", True)


def test_a_call_whose_missing_input_has_no_stand_in_is_named_in_a_warning(tmp_path):
    model = Net(lambda net, y, extra, _: y.tanh() if extra is None else y + extra)
    outcome = watched(tmp_path, model, call(rows(2)), call(rows(2), torch.randn(2, 3)))
    assert fates(outcome) == [("left out", None), ("matched", "trainer")]
    assert "recorded call 1. The files always take 'extra'" in outcome.report.warnings[0]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((0.5, 2.0), "float32"),
        ((1, 0.25), "float32"),
        ((2, 3), "int64"),
        (np.float32([1, 3]), "float32"),
    ],
)
def test_a_number_that_differs_becomes_an_input(tmp_path, values, dtype):
    model = Net(lambda net, y, temperature, _: y / temperature)
    calls = (
        [call(rows(2), values[0])] * 20 + [call(rows(2), values[1])] + [call(rows(3), values[0])]
    )
    outcome = watched(tmp_path, model, *calls, formats=BOTH)
    assert_proved(outcome, 3)
    assert outcome.details["inputs"][1] == {"name": "extra", "dtype": dtype, "shape": []}
    for format in BOTH:
        assert_matches(outcome.open(format), model, rows(5), torch.tensor(7).to(vars(torch)[dtype]))


def test_a_number_that_one_call_leaves_at_its_default_becomes_an_input(tmp_path):
    class Tempered(nn.Module):
        def forward(self, x, temperature=2.0):
            return x / temperature

    outcome = watched(tmp_path, Tempered(), call(rows(2)), call(rows(2), temperature=0.5))
    assert_proved(outcome, 2)
    assert_matches(outcome.open(), Tempered(), rows(3), torch.tensor(4.0))


def test_numbers_and_texts_that_nothing_reads_are_no_inputs(tmp_path):
    calls = [call({"x": rows(2), "ids": [n, n + 1], "file": f"{n}.png"}) for n in range(5)]
    outcome = watched(tmp_path, Keyed(), *calls)
    assert (outcome.names("inputs"), outcome.report.proof) == (["batch.x"], "trainer")


@pytest.mark.parametrize(
    ("forward", "values", "code"),
    [
        (lambda net, y, n, _: y * {1: 2, 2: 5}[n], (1, 2), "bad_inputs"),
        (
            lambda net, y, n, _: y * n if isinstance(n, float) else y * n * 2,
            (1.5, 2.0),
            "bad_inputs",
        ),
        (lambda net, y, n, _: y.tanh() if n > 1 else y, (1, 2), "value_dependent_branch"),
    ],
)
def test_a_number_that_cannot_be_an_input_is_refused(tmp_path, forward, values, code):
    outcome = watched(tmp_path, Net(forward), *(call(rows(2), value) for value in values))
    assert outcome.code == code, outcome.report


@pytest.mark.parametrize("values", [(False, True), ("", "tanh"), (None, 3), (True, None)])
def test_a_flag_that_changes_the_result_is_refused_by_name_with_the_cure(tmp_path, values):
    model = Net(lambda net, y, flag, _: y.tanh() if flag in (True, "tanh", 3) else y)
    calls = [call(rows(2), values[0])] * 10 + [call(rows(2), values[1])]
    outcome = watched(tmp_path, model, *calls)
    assert outcome.code in ("bad_inputs", "value_dependent_branch")
    assert "'extra' changes the result" in outcome.message
    assert "as the example" in outcome.message

    recorded = recorded_calls(model, calls)
    cured = export(tmp_path, model, rows(2), values[1], recorded=recorded)
    assert fates(cured) == [("left out", None), ("matched", "trainer")]


def test_a_flag_that_changes_nothing_is_no_obstacle(tmp_path):
    model = Net(lambda net, y, verbose, _: y)
    assert_proved(watched(tmp_path, model, call(rows(2), True), call(rows(2), False)), 2)


def loss(y, labels):
    return nn.functional.cross_entropy(y, labels % 3)


CONDITIONED = {
    "beside a penalty": lambda net, y, _, labels: (
        y if labels is None else y + net.classes(labels),
        y.square().mean(),
    ),
    "beside a loss": lambda net, y, _, labels: (
        {"y": y} if labels is None else {"y": y + net.classes(labels), "loss": loss(y, labels)}
    ),
    "a further output": lambda net, y, _, labels: (
        (y,) if labels is None else (y, net.classes(labels), loss(y, labels))
    ),
    "only a score": lambda net, y, _, labels: (
        y.sum() if labels is None else (y * net.classes(labels)).sum()
    ),
}


@pytest.mark.parametrize("kind", CONDITIONED)
def test_labels_on_which_another_output_depends_are_an_input(tmp_path, kind):
    model = Net(CONDITIONED[kind])
    calls = (call(rows(count), labels=torch.randint(5, (count,))) for count in (4, 3))
    outcome = watched(tmp_path, model, *calls)
    assert_proved(outcome, 2)
    assert_matches(outcome.open(), model, rows(9), labels=torch.randint(5, (9,)))


FOR_THE_LOSS = {
    "first": lambda net, y, _, labels: (y,) if labels is None else (loss(y, labels), y),
    "last": lambda net, y, _, labels: (y, None if labels is None else loss(y, labels)),
    "beside a penalty": lambda net, y, _, labels: (
        (y, y.square().mean()) if labels is None else (loss(y, labels), y, y.square().mean())
    ),
}


@pytest.mark.parametrize("kind", FOR_THE_LOSS)
def test_labels_that_serve_only_the_loss_are_left_out_with_it(tmp_path, kind):
    model = Net(FOR_THE_LOSS[kind])
    outcome = watched(tmp_path, model, call(rows(4), labels=torch.randint(5, (4,))))
    assert_proved(outcome, 1)
    assert_matches(outcome.open(), model, rows(9))


class Quiet(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(torch.log1p(x.abs()).flatten(1), dim=1)


def wrong_when(monkeypatch, is_wrong):
    """Every ONNX file gives other numbers for these inputs."""
    load = Onnx.load_published

    def damaged(format):
        run = load(format)
        return lambda inputs: tuple(t + is_wrong(inputs[0]) for t in run(inputs))

    monkeypatch.setattr(Onnx, "load_published", damaged)


@pytest.mark.parametrize("shape", [(3, 8), (7, 8), (5, 6)])
def test_a_wrong_answer_in_a_batch_of_another_shape_is_not_cured_by_fixing_an_axis(
    tmp_path, monkeypatch, shape
):
    wrong_when(monkeypatch, lambda x: bool((x == 7777).any()))
    last = torch.rand(shape)
    last[-1, -1] = 7777
    outcome = watched(tmp_path, Quiet(), call(torch.rand(5, 8)), call(last))
    assert outcome.code == "mismatch", outcome.report
    assert "dynamic_axes" not in outcome.message


def test_the_last_quiet_batch_gets_the_right_answer(tmp_path):
    quiet = torch.rand(5, 8) * 3e-7
    outcome = watched(tmp_path, Quiet(), call(torch.rand(5, 8) + 0.1), call(quiet[:3]))
    assert_proved(outcome, 2)
    assert_matches(outcome.open(), Quiet(), quiet)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("function", [torch.log1p, torch.expm1])
def test_functions_for_quiet_values_keep_their_digits(tmp_path, function, dtype):
    sizes = torch.logspace(-30, 1.5, 200)
    x = torch.cat([sizes, -sizes, torch.tensor([0, -1, torch.inf, -torch.inf])])
    x = x.to(dtype) if dtype.is_floating_point else torch.arange(-1, 403) % 9
    model = Net(None)
    model.forward = lambda x: function(x)
    outcome = export(tmp_path, model, x.abs().clamp(max=1))
    torch.testing.assert_close(outcome.open()(x)[0], function(x), atol=0, rtol=2e-6, equal_nan=True)


def test_calls_that_a_fixed_axis_shuts_out_are_named_and_their_rows_replayed(tmp_path, monkeypatch):
    wrong_when(monkeypatch, lambda x: len(x) != 5)
    outcome = watched(tmp_path, nn.Linear(4, 3), call(rows(5)), call(rows(3)), call(rows(12)))
    assert outcome.details["inputs"][0]["shape"] == [5, 4]
    assert "shut out 'recorded call 1', 'recorded call 2'" in outcome.report.warnings[1]
    assert fates(outcome) == [("matched", "trainer")] * 3
    notes = [each.note.partition(",")[0] for each in outcome.report.manifest.calls]
    assert notes == ["", "3 of its rows", "12 of its rows"]


def test_rows_that_depend_on_each_other_are_left_out_with_the_reason(tmp_path):
    model = Net(lambda net, y, *_: y - y.mean(0))
    recorded = recorded_calls(model, [call(rows(5)), call(rows(3))])
    outcome = export(tmp_path, model, rows(5), recorded=recorded)
    assert (fates(outcome), outcome.report.warnings) == (
        [("left out", None), ("matched", "trainer")],
        (),
    )


@pytest.mark.parametrize("format", BOTH)
def test_a_file_that_changes_after_its_validation_is_found_by_the_replay(
    tmp_path, monkeypatch, format
):
    kind = Onnx if format == "onnx" else TorchScript
    describe = kind.describe

    def describe_and_swap(self, entry, run):
        self.path.write_bytes(other.path(format).read_bytes())
        return describe(self, entry, run)

    other = export(tmp_path, nn.Linear(4, 3), rows(2), formats=(format,), dynamic_axes="batch")
    monkeypatch.setattr(kind, "describe", describe_and_swap)
    outcome = watched(tmp_path, nn.Linear(4, 3), call(rows(2)), formats=(format,))
    assert (outcome.code, "does not repeat" in outcome.message) == ("mismatch", True)


def test_a_file_that_has_not_changed_is_loaded_once(tmp_path, monkeypatch):
    loads, load = [], Onnx.load_published
    monkeypatch.setattr(Onnx, "load_published", lambda self: loads.append(self) or load(self))
    monkeypatch.setattr(float32, "with_infinity", lambda reference: ())
    outcome = watched(tmp_path, nn.Linear(4, 3), call(rows(2)), call(rows(3)), formats=("onnx",))
    assert (outcome.report.proof, len(loads)) == ("trainer", 1)


class LastButOne(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=64, hidden_size=16, num_hidden_layers=3, num_attention_heads=2
        )
        self.bert = transformers.BertModel(config)

    def forward(self, ids):
        return self.bert(ids, output_hidden_states=True).hidden_states[-2].mean(1)


class HooksItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.is_hooked = nn.Embedding(64, 3), False

    def forward(self, ids):
        if not self.is_hooked:
            self.is_hooked = True
            self.table.register_forward_hook(lambda module, inputs, output: 2 * output)
        return self.table(ids)


@pytest.mark.parametrize("kind", [LastButOne, HooksItself])
def test_a_hook_that_a_first_call_installs_is_there_once_on_the_worker(apart, tmp_path, kind):
    model, ids = kind(), torch.randint(64, (6, 5))
    outcome = apart.export_watched(tmp_path, model, lambda: (model(ids), model(ids[:5, :3])))
    assert_proved(outcome, 2)
    assert_matches(outcome.open(), model, torch.randint(64, (1, 20)))

    unused = kind().eval()
    outcome = apart.export(tmp_path, unused, ids, dynamic_axes="auto", outputs=("output",))
    assert_matches(outcome.open(), unused, ids[:2])


def test_the_worker_has_the_hidden_states_that_the_trainer_had(apart, tmp_path):
    model, ids = tiny("google-bert/bert-base-uncased"), torch.randint(99, (6, 5))
    outcome = apart.export_watched(tmp_path, model, lambda: model(ids, output_hidden_states=True))
    assert_proved(outcome, 1)
    expected = eager(model, ids, output_hidden_states=True)
    assert len(outcome.names("outputs")) == len(list(leaves(expected)))
