"""`dynamic_axes="auto"` finds the axes that a person would declare, and names them as one would."""

from contextlib import suppress

import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from torch import nn

from offramp import Axis
from offramp_export.formats.onnx import convert
from offramp_export.trace import pace
from tests.export.harness import assert_matches, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


def shapes(outcome):
    assert outcome.report.failure is None, outcome.report.failure
    return {port["name"]: list(port["shape"]) for port in outcome.details["inputs"]}


def auto(folder, model, *args, **options):
    return export(folder, model, *args, dynamic_axes="auto", **options)


def convolutional(*head):
    return nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), *head, nn.Flatten(), nn.LazyLinear(2))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 4)

    def forward(self, input_ids, attention_mask, decoder_input_ids):
        source = self.embed(input_ids) * attention_mask.unsqueeze(-1)
        return self.embed(decoder_input_ids) @ source.transpose(1, 2)


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        return x + self.position


class Pooled(nn.Module):
    """Past 16 steps it takes another path, and TorchScript cannot compile a lambda."""

    def forward(self, x):
        if x.shape[1] > 16:
            x = (lambda steps: steps[:, ::2])(x)
        return x.mean(1) @ torch.ones(4, 2)


class Unrolled(nn.Module):
    def forward(self, x):
        total = torch.zeros(4)
        for step in range(x.shape[1]):
            total = (total + x[:, step]).tanh()
        return total


@pytest.mark.parametrize(
    ("head", "expected"),
    [([nn.AdaptiveAvgPool2d(1)], ["batch", 3, "height", "width"]), ([], ["batch", 3, 9, 9])],
)
def test_an_images_sides_are_dynamic_if_the_model_takes_others(tmp_path, head, expected):
    model, x = convolutional(*head), torch.randn(2, 3, 9, 9)
    model(x)
    outcome = auto(tmp_path, model, x)

    assert shapes(outcome) == {"input": expected}
    assert_matches(outcome.open(), model, torch.randn(5, 3, *((12, 17) if head else (9, 9))))


def test_axes_that_move_together_share_a_name_though_all_sizes_are_equal(tmp_path):
    model, ids = Translator(), torch.randint(50, (6, 6))
    outcome = auto(tmp_path, model, ids, torch.ones_like(ids), ids.flip(0))

    assert shapes(outcome) == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "length"],
        "decoder_input_ids": ["batch", "decoder_length"],
    }
    source, target = torch.randint(50, (3, 9)), torch.randint(50, (3, 2))
    assert_matches(outcome.open(), model, source, (source > 9).long(), target)


def test_a_size_that_the_weights_fix_stays_fixed_without_a_word(tmp_path):
    outcome = auto(tmp_path, Positional(), torch.randn(2, 5, 4))

    assert (shapes(outcome), outcome.report.warnings) == ({"x": ["batch", 5, 4]}, ())


def test_a_batch_of_one_is_a_batch(tmp_path):
    assert shapes(auto(tmp_path, nn.Linear(4, 2), torch.randn(1, 4))) == {"input": ["batch", 4]}


def test_an_axis_with_a_branch_is_bounded_and_reported(tmp_path):
    outcome = auto(tmp_path, Pooled(), torch.randn(2, 8, 4))

    assert shapes(outcome) == {"x": ["batch", "length", 4]}
    assert outcome.details["axes"]["length"]["max"] == 16
    assert "'length' only up to 16" in outcome.report.warnings[0]
    assert_matches(outcome.open(), Pooled(), torch.randn(3, 16, 4))


@pytest.mark.parametrize(
    "scale",
    [
        lambda n: max(9 / n, 1.0),
        lambda n: min(n / 9, 1.0),
        lambda n: 1 if n > 9 else 10 - n,
        lambda n: 1 if n > 9 else 1 + (9 - n) // 4,
    ],
)
def test_two_paths_that_meet_where_they_part_are_told_apart_further_down(tmp_path, scale):
    model = Function(lambda x: (x - x[:1]) * scale(x.shape[0]))
    run = auto(tmp_path, model, torch.randn(12, 2)).open()

    for batch in range(1, 15):
        with suppress(Fail, InvalidArgument):  # It may reject a size.
            assert_matches(run, model, torch.randn(batch, 2))
    assert_matches(run, model, torch.randn(30, 2))


def test_squeezing_an_axis_that_is_longer_is_a_branch_on_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "ROUTES", {"dynamo": convert.ROUTES["dynamo"]})
    model = Function(lambda x: x.squeeze(0) * 2)
    outcome = auto(tmp_path, model, torch.randn(4, 1))

    assert "The files take 'batch' only from 2" in outcome.report.warnings[0]
    assert_matches(outcome.open(), model, torch.randn(7, 1))


def test_an_axis_that_no_route_gets_right_is_fixed_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "ROUTES", {"trace": convert.ROUTES["trace"]})
    outcome = auto(tmp_path, Unrolled(), torch.randn(2, 3, 4))

    assert shapes(outcome) == {"x": ["batch", 3, 4]}
    assert "'length' is fixed at 3" in outcome.report.warnings[0]


def test_a_run_keeps_its_signature_and_its_graph(tmp_path):
    def ids(*shape):
        return torch.randint(50, shape)

    def call(length, target):
        return ids(2, length), torch.ones(2, length, dtype=torch.long), ids(2, target)

    # These two calls alone would suggest that source and target have one length.
    first = auto(tmp_path, Translator(), *call(4, 4))
    second = auto(tmp_path, Translator(), *call(4, 4), check_inputs=[(call(7, 7), {})], after=first)

    assert shapes(second) == shapes(first)
    assert second.report.graph_reused


class Padding(nn.Module):
    """Each stage pads an odd side, which TorchScript cannot compile with `**options`."""

    def forward(self, x, **options):
        for _ in range(3):
            if x.shape[2] % 2:
                x = nn.functional.pad(x, (0, 0, 0, 1), value=1)
            if x.shape[3] % 2:
                x = nn.functional.pad(x, (0, 1), value=1)
            x = nn.functional.avg_pool2d(x, 2)
        return x


def test_a_stride_is_found_as_a_step_between_sizes(tmp_path):
    outcome = auto(tmp_path, Padding(), torch.randn(2, 3, 32, 32))

    assert [outcome.details["axes"][side]["multiple_of"] for side in ("height", "width")] == [8, 8]
    assert "The files take 'height' only in multiples of 8." in outcome.report.warnings[0]
    assert_matches(outcome.open(), Padding(), torch.randn(3, 3, 8, 104))


@pytest.mark.parametrize("format", ["onnx", "torchscript", "pt2"])
def test_every_format_rejects_a_size_between_the_steps(tmp_path, format):
    axes = {"x": {2: Axis("height", multiple_of=8, min=10, max=100)}}
    run = export(
        tmp_path, Padding(), torch.randn(2, 3, 32, 32), dynamic_axes=axes, formats=(format,)
    ).open(format)

    for height in (16, 96):
        assert_matches(run, Padding(), torch.randn(2, 3, height, 32))
    for height in (8, 36, 100, 104):
        with pytest.raises(Exception, match=r"height|Guard failed|size"):
            run(torch.randn(2, 3, height, 32))


def test_a_refusal_offers_the_step(tmp_path):
    outcome = export(
        tmp_path, Padding(), torch.randn(2, 3, 32, 32), dynamic_axes={"x": {2: "rows"}}
    )

    assert "bound the axis with Axis('rows', multiple_of=8)." in outcome.message


class Stages(nn.Module):
    """Pads to a window of 7 and halves, so the expression of a side doubles in every stage."""

    def forward(self, x):
        for _ in range(4):
            x = nn.functional.pad(x, (0, (7 - x.shape[3] % 7) % 7, 0, (7 - x.shape[2] % 7) % 7))
            x = nn.functional.avg_pool2d(x, 2)
        return x


def test_sides_that_never_varied_are_fixed_if_their_sizes_get_tangled(tmp_path):
    outcome = auto(tmp_path, Stages(), torch.randn(2, 3, 56, 56))

    assert shapes(outcome) == {"x": ["batch", "channels", 56, 56]}
    assert "To wait, declare the axes." in outcome.report.warnings[0]


def test_only_sides_that_never_varied_get_no_second_attempt_after_a_slow_one(tmp_path, monkeypatch):
    def fails_for_sides(conversion, dynamo=convert.ROUTES["dynamo"]):
        graph = dynamo(conversion)
        assert "height" not in conversion.signature.axes
        return graph

    monkeypatch.setitem(convert.ROUTES, "dynamo", fails_for_sides)
    monkeypatch.setattr(pace, "_SECOND_TRY_SECONDS", 0)
    model, x, other = Function(torch.sin), torch.randn(2, 3, 32, 32), torch.randn(2, 3, 16, 24)

    assert shapes(auto(tmp_path, model, x)) == {"x": ["batch", "channels", 32, 32]}
    varied = auto(tmp_path, model, x, check_inputs=[((other,), {})])
    assert shapes(varied) == {"x": ["batch", "channels", "height", "width"]}


class Windows(nn.Module):
    def forward(self, x, **options):
        pad = -x.shape[1] % 4
        if pad > 0:
            x = nn.functional.pad(x, (0, 0, 0, pad))
        x = x.unflatten(1, (-1, 4)).softmax(2).flatten(1, 2)
        return x[:, :-pad] if pad > 0 else x


@pytest.mark.parametrize("length", [8, 9])
def test_the_side_of_a_branch_that_pads_serves_for_both(tmp_path, length):
    outcome = auto(tmp_path, Windows(), torch.randn(2, length, 1))

    assert not outcome.report.warnings
    for other in (4, 5, 30):
        assert_matches(outcome.open(), Windows(), torch.randn(3, other, 1))


def test_len_and_int_do_not_fix_an_axis(tmp_path, monkeypatch):
    class Counts(nn.Module):
        def forward(self, x):
            return x.reshape(len(x), -1)[:, : int(x.shape[1] * 1.5)]

    monkeypatch.setattr(convert, "ROUTES", {"dynamo": convert.ROUTES["dynamo"]})
    outcome = export(tmp_path, Counts(), torch.randn(2, 5, 3), dynamic_axes={"x": {0: "b", 1: "n"}})

    assert_matches(outcome.open(), Counts(), torch.randn(7, 11, 3))
