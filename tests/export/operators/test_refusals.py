"""A refusal names the operator and its line, and each cure that it offers gives a right file."""

import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from offramp import Axis
from offramp_export.formats.onnx.translations import TRANSLATIONS
from offramp_export.formats.onnx.translations.nodes import like, op
from tests.export.cases.case import BATCH, Head
from tests.export.harness import assert_matches, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"(test_refusals.py:{first + next(i for i, line in enumerate(lines) if text in line)})"


class Deep(Head):
    def angle(self, x):
        return torch.atan2(x[:, 1:], x[:, :-1] - 1)

    def forward(self, x):
        other = self.head(x).tanh()
        return other, (self.angle(x.clone()).t().contiguous() * 2).cumsum(0)[1:].t() + other


def test_a_mismatch_names_the_first_operator_that_differs(tmp_path, stock):
    stock("aten::atan2")
    outcome = export(tmp_path, Deep(), X)

    assert f"whose result differs is atan2 {line_of(Deep.angle, 'atan2')}" in outcome.message
    assert outcome.message.endswith("To export it, compute that step another way.")
    assert not list(outcome.workspace.output.glob("*.onnx"))


@pytest.fixture
def faulty_tanh(monkeypatch, only_route):
    only_route("dynamo")
    return lambda fault: monkeypatch.setitem(TRANSLATIONS, "aten::tanh", fault)


def test_the_tolerances_offered_for_a_small_error_accept_it(tmp_path, faulty_tanh):
    faulty_tanh(lambda x: op.Tanh(x) * like(1.0005, x))
    message = export(tmp_path, nn.Tanh(), X).message
    atol, rtol = map(float, re.search(r"set atol=(\S+) and rtol=(\S+)", message).groups())

    cured = export(tmp_path, nn.Tanh(), X, atol=atol, rtol=rtol)
    assert_matches(cured.open(), nn.Tanh(), X * 3, tolerance=1e-3)


def test_tolerances_that_are_too_tight_are_blamed(tmp_path, faulty_tanh):
    faulty_tanh(lambda x: op.Tanh(x) * like(1.00001, x))

    assert "leave atol and rtol unset" in export(tmp_path, nn.Tanh(), X, atol=0, rtol=0).message
    assert_matches(export(tmp_path, nn.Tanh(), X).open(), nn.Tanh(), X * 3)


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (lambda x: op.Log(op.Relu(x)), "is -inf"),
        (lambda x: op.Tanh(x) * like(1.2, x), "where PyTorch gives"),
        (lambda x: op.GatherElements(x, op.Cast(x * like(1e3, x), to=7)), "it raises"),
    ],
    ids=["infinite", "large", "crash"],
)
def test_no_tolerance_is_offered_for_a_fault(tmp_path, faulty_tanh, fault, problem):
    faulty_tanh(fault)
    message = export(tmp_path, nn.Tanh(), X).message

    assert problem in message
    assert "atol" not in message


def test_an_operator_that_is_wrong_at_some_sizes_gets_no_bound(tmp_path, stock):
    stock("aten::upsample_bilinear2d.vec")
    model, x = nn.Upsample(scale_factor=0.7, mode="bilinear"), torch.randn(1, 1, 89, 4)
    axes = {"input": {0: "batch", 2: "height"}}
    message = export(tmp_path, model, x, dynamic_axes=axes).message

    assert "leave 'height' out of dynamic_axes" in message
    assert "bound" not in message
    cured = export(tmp_path, model, x, dynamic_axes={"input": {0: "batch"}})
    assert_matches(cured.open(), model, torch.randn(3, 1, 89, 4))


class Long(nn.Module):
    def forward(self, x, **unused):
        return x * 2 if x.shape[0] > 9 else x + 1


class Compilable(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 9 else x + 1


def test_each_cure_for_a_branch_on_a_size(tmp_path):
    message = export(tmp_path, Long(), X, dynamic_axes=BATCH).message

    assert "bound the axis with Axis('batch', max=9)" in message
    bounded = export(tmp_path, Long(), X, dynamic_axes={"x": {0: Axis("batch", max=9)}})
    assert_matches(bounded.open(), Long(), torch.randn(9, 6))

    assert "torch.jit.script" in message
    compiled = export(tmp_path, Compilable(), X, dynamic_axes=BATCH)
    assert_matches(compiled.open(), Long(), torch.randn(30, 6))


def test_a_format_without_a_script_route_does_not_offer_it(tmp_path):
    outcome = export(tmp_path, Long(), X, dynamic_axes=BATCH, formats=("pt2",))

    assert outcome.code == "size_dependent_branch"
    assert "torch.jit.script" not in outcome.message


def test_a_step_and_no_bound_is_offered_for_a_branch_that_recurs(tmp_path, only_route):
    only_route("dynamo")
    model = Function(lambda x: x * 2 if x.shape[0] % 2 else x + 1)

    message = export(tmp_path, model, X, dynamic_axes=BATCH).message
    assert message.endswith("Axis('batch', multiple_of=2).")


def test_a_real_input_cures_an_example_on_which_rounding_decides(tmp_path):
    def standardize(x):
        centred = x.exp().log() - x.mean(1, keepdim=True)
        return centred / centred.abs().amax(1, keepdim=True).add(1e-12)

    model, made_up = Function(standardize), 0.3 + 3e-7 * X
    outcome = export(tmp_path, model, made_up)

    assert (outcome.code, "give a real one" in outcome.message) == ("unstable", True)
    assert_matches(export(tmp_path, model, X).open(), model, X * 3)


def test_leaving_the_opset_unset_cures_one_that_the_graph_cannot_have(tmp_path, only_route):
    only_route("dynamo")
    model, x = nn.Sequential(nn.LayerNorm(6), nn.GELU()), X

    assert "Leave opset unset" in export(tmp_path, model, x, opset=11).message
    assert_matches(export(tmp_path, model, x).open(), model, x * 3)


class Spectrum(Head):
    def singular_values(self, x):
        return torch.linalg.svdvals(x)

    def forward(self, x):
        return self.singular_values(self.head(x))


def test_an_unsupported_operator_gets_its_line_a_cure_and_a_short_log(tmp_path, capfd):
    model = Spectrum()
    outcome = export(tmp_path, model, X)

    cause = f"no translation of the operator _linalg_svd {line_of(model.singular_values, 'svd')}"
    assert cause in outcome.message
    assert "torch.linalg.svdvals(x)" in outcome.report.failure.traceback
    log = "".join(capfd.readouterr())
    assert cause in log.splitlines()[0]
    assert "IR graph" not in log

    assert "formats=['torchscript']" in outcome.message
    cured = export(tmp_path, model, X, formats=("torchscript",))
    assert_matches(cured.open("torchscript"), model, X * 3)


def test_a_missing_kernel_gets_its_line(tmp_path):
    def convolve(x):
        return functional.conv1d(x[None], x[:, :2].T[..., None].exp())

    message = export(tmp_path, Function(convolve), X.double()).message

    assert f"onnxruntime has no Conv for this dtype {line_of(convolve, 'conv1d')}" in message


def test_the_log_has_no_dump_of_a_graph(tmp_path, capfd):
    class Branching(nn.Module):
        def forward(self, x, **unused):
            for _ in range(200):
                x = x.sin()
            return x if x.sum() > 0 else -x

    assert export(tmp_path, Branching(), X).code == "value_dependent_branch"
    assert len("".join(capfd.readouterr())) < 10_000
