"""Infinities, NaN, tiny arguments, tails and narrow integers, by every route."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.export.cases.case import BATCH
from tests.export.harness import assert_matches, eager, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

INF, NAN = math.inf, math.nan
X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
every_route = pytest.mark.parametrize("route", ["dynamo", "trace", "script"])


def assert_same(run, model, x, rtol=1e-5):
    torch.testing.assert_close(run(x), eager(model, x), rtol=rtol, atol=0, equal_nan=True)


@every_route
def test_a_clamp_leaves_its_open_end_infinite(tmp_path, only_route, route):
    class Clamps(nn.Module):
        def forward(self, x):
            return x.clamp(min=0.1), x.clamp(max=2), x.clamp_min(0), x.relu(), x.clamp(-1, 1)

    only_route(route)
    run = export(tmp_path, Clamps(), X).open()
    assert_same(run, Clamps(), X.index_fill(1, torch.tensor([0, 3]), INF) * X.sign())


@every_route
def test_tiny_results_keep_their_digits(tmp_path, only_route, route):
    class Small(nn.Module):
        def forward(self, x):
            near = x.abs().clamp(max=0.5)
            return (-near).expm1(), near.log1p(), x.sigmoid().log(), functional.softplus(x)

    only_route(route)
    run = export(tmp_path, Small(), torch.randn(5), dynamic_axes=BATCH).open()
    assert_same(run, Small(), torch.cat([torch.logspace(-30, 0, 90), -torch.arange(70.0)]))


@every_route
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_negative_integers_round_down(tmp_path, only_route, route, dtype):
    class Reduces(nn.Module):
        def forward(self, x):
            return (
                x >> 3,
                x // 5,
                x // 100,
                x % 7,
                x.clamp(-9, 9),
                torch.where(x > 0, x, -x).amax(1),
            )

    only_route(route)
    run = export(tmp_path, Reduces(), torch.randint(100, (4, 6), dtype=dtype)).open()
    limits = torch.iinfo(dtype)
    assert_same(run, Reduces(), torch.randint(limits.min + 1, limits.max, (4, 6), dtype=dtype), 0)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.amax(), lambda x: x.argmax(1), lambda x: x > 0, lambda x: torch.fft.irfft2(x)],
    ids=["a number", "an index", "a truth", "irfft2"],
)
def test_nan_is_rejected_before_it_can_become_plausible(tmp_path, function):
    outcome = export(tmp_path, Function(function), X)

    assert outcome.entry()["rejects_nan"] == ["x"]
    assert not any("NaN" in warning for warning in outcome.report.warnings)
    assert_matches(outcome.open(), Function(function), X * 2)
    for place in (0, 7, 23):
        with pytest.raises(Exception, match="x must not hold NaN"):
            outcome.open()(X.flatten().index_fill(0, torch.tensor(place), NAN).view(4, 6))


@every_route
def test_a_model_that_is_meant_for_nan_gets_it_where_pytorch_does(tmp_path, only_route, route):
    class Gaps(nn.Module):
        def forward(self, x):
            pooled = functional.max_pool1d(x[None], 2)
            return x.amax(1).isnan(), x.amin(0), x.argmax(1), pooled

    only_route(route)
    outcome = export(tmp_path, Gaps(), X)

    assert "rejects_nan" not in outcome.entry()
    for _ in range(20):
        assert_same(outcome.open(), Gaps(), X.masked_fill(torch.rand(4, 6) < 0.15, NAN))


@every_route
def test_no_route_spreads_nan_from_beside_a_diagonal(tmp_path, only_route, route):
    class Diagonal(nn.Module):
        def forward(self, x):
            return x.diagonal(1).isnan()

    only_route(route)
    outcome = export(tmp_path, Diagonal(), X)

    if route == "dynamo":
        assert_same(outcome.open(), Diagonal(), X.masked_fill(X < 0, NAN))
    else:
        assert outcome.code == "mismatch"


def test_only_the_input_that_has_nan_in_the_example_takes_it(tmp_path):
    class Fills(nn.Module):
        def forward(self, x, known, other):
            return torch.where(known, x, other)

    holed = X.masked_fill(X < 0, NAN)
    outcome = export(tmp_path, Fills(), holed, X >= 0, X)

    assert outcome.entry()["rejects_nan"] == ["other"]
    assert_matches(outcome.open(), Fills(), holed.flip(0), X.flip(0) >= 0, X)


def test_an_infinity_that_a_translation_would_spread_is_rejected(tmp_path):
    model = nn.AdaptiveAvgPool2d((3, 4))
    outcome = export(tmp_path, model, X[None])

    assert outcome.report.warnings == ("The ONNX files raise an error for an infinity in 'input'.",)
    with pytest.raises(Exception, match="input must be finite"):
        outcome.open()(X[None].index_fill(2, torch.tensor(0), INF))


def test_strides_address_memory_and_not_rows(tmp_path):
    model = Function(lambda x: (x.t() + 1).as_strided((3, 4), (5, 2), 1))
    assert_matches(export(tmp_path, model, X).open(), model, X * 3)
