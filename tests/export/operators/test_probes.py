"""Probes with zeros, repeats, large integers and NaN find what noise cannot."""

import pytest
import torch
from torch import nn

from offramp_export.formats.onnx import finish
from offramp_export.formats.onnx.repairs import nan
from tests.export.cases.case import BATCH
from tests.export.harness import assert_matches, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))


def test_a_fault_at_exact_zeros_is_found(tmp_path, stock):
    stock("aten::atan2")
    outcome = export(tmp_path, Function(lambda x: torch.atan2(x[:, 1:], x[:, :-1] - 1)), X)

    assert "on the probe 'zeros and repeated values'" in outcome.message


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_fault_on_large_integers_is_found(tmp_path, stock, dtype):
    stock("aten::div.Tensor_mode")
    model = Function(lambda x: torch.div(x, 3600, rounding_mode="trunc"))
    outcome = export(tmp_path, model, torch.randint(10**5, (2, 4), dtype=dtype))

    assert "on the probe 'large integers in x'" in outcome.message


def test_an_index_made_from_zero_over_zero_is_not_compared(tmp_path):
    model = Function(lambda x: (x / x.abs().sum(1, keepdim=True)).amax(1).clamp(0, 1).long())
    assert export(tmp_path, model, X).code is None


class Steps(nn.Module):
    def forward(self, x, count):
        for _ in range(int(count[0] + 1)):
            x = x * 0.5
        return x


class StepsFromList(nn.Module):
    def forward(self, x, count):
        counts: list[int] = (count + 1).tolist()
        for _ in range(counts[0]):
            x = x * 0.5
        return x


class UntilSmall(nn.Module):
    def forward(self, x, count):
        while not bool(x.abs().max() < 1):
            x = x / 2
        return x


@pytest.mark.parametrize("model", [Steps, StepsFromList, UntilSmall])
def test_a_model_that_would_never_finish_is_spared_the_probe(tmp_path, model):
    outcome = export(tmp_path, model(), X, torch.tensor([3, 5]), formats=("torchscript",))

    assert_matches(outcome.open("torchscript"), model(), X * 9, torch.tensor([7, 1]))


def test_another_packages_kernel_is_never_given_nan(tmp_path):
    seen = []

    @torch.library.custom_op("offramp_tests::unchecked", mutates_args=())
    def unchecked(x: torch.Tensor) -> torch.Tensor:
        seen.append(bool(x.isnan().any()))
        return x + 1

    assert export(tmp_path, Function(unchecked), X, formats=("torchscript",)).code is None
    assert seen
    assert not any(seen)


@pytest.fixture
def extremes_skip_nan(monkeypatch):
    monkeypatch.setattr(nan, "REPAIRS", {})


def test_a_file_that_neither_rejects_nan_nor_passes_it_on_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(finish, "guard_values", lambda *_: None)
    outcome = export(tmp_path, Function(lambda x: x.amax(1)), X)

    assert outcome.code == "mismatch"
    assert "where PyTorch gives nan" in outcome.message


@pytest.mark.parametrize("test", [torch.nan_to_num, torch.isnan, torch.isfinite, lambda x: x != x])
def test_it_is_a_mismatch_if_the_model_tests_for_nan(tmp_path, only_route, extremes_skip_nan, test):
    only_route("trace")
    outcome = export(tmp_path, Function(lambda x: test(x.amax(1))), X)

    assert outcome.code == "mismatch"
    assert "the model tests for it with" in outcome.message
    assert "first operator whose result differs is amax (test_probes.py" in outcome.message


def test_it_is_a_mismatch_if_the_example_has_nan(tmp_path, only_route, extremes_skip_nan):
    only_route("trace")
    x = X.clone()
    x[0, 0] = torch.nan
    outcome = export(tmp_path, Function(lambda x: x.amax(1)[1:]), x)

    assert outcome.code == "mismatch"


def test_a_model_that_fills_in_nan_first_has_no_warning(tmp_path):
    outcome = export(tmp_path, Function(lambda x: x.nan_to_num().amax(1)), X)

    assert (outcome.code, outcome.report.warnings) == (None, ())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_ties_that_change_the_example_are_a_warning_which_a_stable_sort_ends(tmp_path, dtype):
    x = torch.randint(3, (4, 40)).to(dtype)
    unstable = Function(lambda x: x.topk(20).indices)
    stable = Function(lambda x: x.sort(descending=True, stable=True).indices[:, :20])

    (warning,) = export(tmp_path, unstable, x, dynamic_axes=BATCH).report.warnings
    assert "on the example, where topk (test_probes.py" in warning
    assert "sort(stable=True)" in warning
    cured = export(tmp_path, stable, x, dynamic_axes=BATCH)
    assert not cured.report.warnings
    assert_matches(cured.open(), stable, x.flip(1))


def test_ties_in_probes_alone_are_no_warning(tmp_path):
    outcome = export(tmp_path, Function(lambda x: x.topk(20).indices), torch.randn(40, 40))

    assert "zeros and repeated values" in outcome.entry()["rounding_sensitive_probes"]
    assert not any("ties" in warning for warning in outcome.report.warnings)
