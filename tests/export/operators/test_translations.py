"""Each of Offramp's own translations, on the values and sizes that set it apart."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from offramp import Axis
from tests.export.cases.case import BATCH, SEQUENCE
from tests.export.harness import assert_matches, eager, export
from tests.export.operators.function import Function

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

INF, NAN = math.inf, math.nan


def check(folder, function, example, *others, axes=BATCH, rtol=1e-5, atol=1e-6, **options):
    """The tolerance is element by element, since these inputs span many orders of magnitude."""
    model = Function(function)
    run = export(folder, model, example, dynamic_axes=axes, **options).open()
    for x in others:
        torch.testing.assert_close(run(x), eager(model, x), rtol=rtol, atol=atol, equal_nan=True)


def pairs(*values):
    return torch.cartesian_prod(*[torch.tensor(values)] * 2)


@pytest.mark.parametrize(("route", "opset"), [("dynamo", None), ("trace", 13), ("script", None)])
def test_atan2_and_logsigmoid_on_the_axes_and_far_out(tmp_path, only_route, route, opset):
    class Angle(nn.Module):
        def forward(self, x):
            return torch.atan2(x[:, 0], x[:, 1]), functional.logsigmoid(x)

    only_route(route)
    options = {"dynamic_axes": BATCH, "opset": opset, "check_inputs": [((pairs(1, NAN),), {})]}
    run = export(tmp_path, Angle(), torch.randn(5, 2), **options).open()

    x = pairs(0.0, -0.0, 1.0, -1.0, 15.0, -200.0, 1e-30, INF, -INF, NAN)
    torch.testing.assert_close(run(x), eager(Angle(), x), rtol=1e-5, atol=1e-12, equal_nan=True)


def test_sums_of_exponentials_do_not_overflow(tmp_path):
    def sums(x):
        return torch.logaddexp(*x.T), torch.logaddexp2(*x.T), x.logcumsumexp(1), torch.hypot(*x.T)

    check(tmp_path, sums, torch.randn(5, 2), pairs(0.0, 1.0, 500.0, -500.0, 1e30, INF, -INF))


@pytest.mark.parametrize(
    ("example", "values"),
    [
        (torch.randint(1, 50, (5, 2)), (1, -1, 7, -3600, 1_700_002_799, -(2**40) - 1, 2**62 + 1)),
        (torch.rand(5, 2) + 1, (1.0, 0.1, -0.1, 7.0, -3.0, 86400.0, 1.7e9)),
    ],
    ids=["integers", "floats"],
)
def test_division_keeps_every_digit(tmp_path, example, values):
    def quotients(x):
        a, b = x.T
        rounded = [torch.div(a, b, rounding_mode=mode) for mode in ("trunc", "floor")]
        return *rounded, a // b, a % b, a.fmod(b), a // 7, a % -7

    check(
        tmp_path,
        quotients,
        example,
        pairs(*values),
        rtol=1e-7 * example.is_floating_point(),
        atol=0,
    )


def test_an_epsilon_is_not_optimized_away(tmp_path, only_route):
    only_route("dynamo")
    check(
        tmp_path,
        lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-12),
        torch.randn(3, 2),
        pairs(0.0, 1e-12),
    )


def rows_with_ties():
    return [torch.randint(-2, 3, (3, length)).float() for length in (2, 3, 8, 33, 100)]


def test_order_statistics_with_ties_at_any_length(tmp_path):
    def statistics(x):
        return (
            *x.sort(dim=1, stable=True, descending=True),
            (x > 0).argsort(dim=1, stable=True),
            *x.median(1),
            x.median(),
            x.kthvalue(2, 1).values,
            x.mode(1).values,
        )

    check(tmp_path, statistics, torch.randn(2, 5), *rows_with_ties(), axes=SEQUENCE)


@pytest.mark.parametrize("route", ["trace", "script"])
def test_the_other_routes_have_a_stable_sort_too(tmp_path, only_route, route):
    class Order(nn.Module):
        def forward(self, x):
            values, places = x.sort(stable=True, dim=1, descending=True)
            return values, places, x.argsort(stable=True, dim=1)

    only_route(route)
    run = export(tmp_path, Order(), torch.randn(2, 5), dynamic_axes=SEQUENCE).open()
    for x in rows_with_ties():
        assert_matches(run, Order(), x)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float16, torch.float64])
def test_replaced_translations_take_other_dtypes(tmp_path, only_route, dtype):
    def mixed(x):
        results = [x // 7, x // 2.5, x % 7, x % 2.5, x.fmod(7), x.sort().values, x.topk(2).values]
        results.append(functional.interpolate(x[None, None] * 1.0, size=(5, 9)))
        return [*results, functional.logsigmoid(x)] if x.is_floating_point() else results

    only_route("dynamo")
    example, other = torch.randint(100, (2, 3, 6)).to(dtype)
    check(tmp_path, mixed, example, other, rtol=1e-3, atol=1e-3 * dtype.is_floating_point)


def test_a_median_skips_or_spreads_nan(tmp_path):
    def medians(x):
        return x.nanmedian(1).values, x.median(1).values, x.sort(1).values, torch.fmax(x, x.flip(1))

    x = torch.tensor([[1, NAN, 3, 2], [NAN] * 4, [4, 1, 3, 2]])
    check(tmp_path, medians, torch.randn(2, 4), x)


def test_running_products_and_extremes_at_any_length(tmp_path):
    def running(x):
        return x.cumprod(1), (x > 0).cumprod(1), *x.cummax(1), *x.cummin(0)

    with_nan = torch.tensor([[1, NAN, 3], [NAN, 0, 2]])
    others = torch.randn(1, 1), with_nan, *rows_with_ties()
    options = {"axes": SEQUENCE, "check_inputs": [((with_nan,), {})]}
    check(tmp_path, running, torch.randn(2, 5), *others, **options)


def test_searchsorted_takes_either_side_of_equal_values(tmp_path):
    def search(x):
        rows = x.sort(1).values
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(rows[0], x, right=True, out_int32=True),
            torch.searchsorted(x, x, side="right", sorter=x.argsort(1)),
            torch.searchsorted(rows[0], 1),
        )

    check(tmp_path, search, torch.randn(2, 5), torch.ones(1, 1), *rows_with_ties(), axes=SEQUENCE)


def test_distances_between_few_and_many_points(tmp_path):
    def distances(x):
        return [torch.cdist(x, x.flip(1) + 1, p) for p in (2, 1, INF)]

    check(tmp_path, distances, torch.randn(5, 3), torch.randn(1, 3), torch.randn(60, 3), atol=1e-4)


def test_quantiles_hold_in_their_tails(tmp_path):
    p = torch.cat([torch.logspace(-30, 0, 200), 1 - torch.logspace(-7, 0, 200)])
    quantiles = lambda x: (x.erfinv(), (-x).erfinv(), torch.special.ndtri(x))  # noqa: E731
    check(tmp_path, quantiles, torch.rand(5), p, rtol=1e-4)


def test_gamma_and_bessel_functions_on_both_sides_of_zero(tmp_path):
    def functions(x):
        return x.lgamma(), x.digamma(), x.polygamma(2), torch.special.i0e(x), torch.special.i1e(x)

    x = torch.cat([torch.logspace(-6, 9, 100), -torch.arange(30) - 0.3])
    check(tmp_path, functions, torch.rand(5) + 0.5, x, rtol=1e-4, atol=1e-5)


def test_linear_systems_that_need_pivoting_at_any_size(tmp_path):
    def solutions(x):
        gram = x @ x.mT + torch.eye(x.shape[1])
        factor = torch.linalg.cholesky(gram)
        return (
            x.inverse(),
            *x.slogdet(),
            torch.linalg.solve(x, gram),
            torch.cholesky_solve(x, factor),
        )

    def matrices(size):
        return (torch.randn(2, size, size) / 4 + 3 * torch.eye(size)).roll(1, 1)

    axes = {"x": {1: Axis("size", max=16), 2: Axis("size", max=16)}}
    check(tmp_path, solutions, matrices(3), matrices(1), matrices(12), axes=axes, atol=1e-4)


class Neighbours(nn.Module):
    def __init__(self, layout):
        super().__init__()
        edges = torch.rand(6, 6) * (torch.arange(36).view(6, 6) % 4 == 0)
        self.adjacency = edges.to_sparse(layout=layout)
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        once = torch.sparse.mm(self.adjacency, self.head(x))
        return self.adjacency @ once, self.adjacency.to_dense().sum(0)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_is_a_weight_like_any_other(apart, tmp_path, layout):
    x = torch.randn(6, 3)
    first = apart.export(tmp_path, model := Neighbours(layout), x)
    assert_matches(first.open(), model, x * 2)

    later = export(tmp_path, model := Neighbours(layout), x, after=first)
    assert_matches(later.open(), model, x * 2)


def test_mixtral_exports_with_one_line(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
    )
    model = transformers.MixtralForCausalLM(config)
    axes = {"input_ids": {0: "batch", 1: "length"}}
    outcome = export(tmp_path, model, torch.randint(50, (2, 6)), dynamic_axes=axes, formats=None)

    for shape in ((1, 1), (3, 41)):
        assert_matches(outcome.open(), model, torch.randint(50, shape))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.arange(x.shape[0]) * (3 / x.shape[0]) + x[:, 0],
        lambda x: torch.ops.aten.mul.Scalar(x, x.shape[0] / 3),
        lambda x: torch.ops.aten.add.Scalar(x, x.shape[0]),
        lambda x: torch.ops.aten.sub.Scalar(x.long(), x.shape[0]),
    ],
)
def test_a_size_as_the_number_of_an_operator(tmp_path, only_route, function):
    only_route("dynamo")
    check(tmp_path, function, torch.randn(4, 2), torch.randn(2, 2), torch.randn(9, 2))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.diff(2, 1), lambda x: torch.diff(x.long(), dim=0, prepend=x[:1].long() - 1)],
)
def test_diff_in_a_trace(tmp_path, only_route, function):
    only_route("trace")
    check(tmp_path, function, 9 * torch.randn(4, 5), 9 * torch.randn(1, 5), 9 * torch.randn(7, 5))
