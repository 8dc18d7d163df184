"""Operators as they are served: on long axes and several threads, by every route."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.export.harness import eager, export

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

slow = pytest.mark.operators
ROUTES = ["dynamo", "trace", pytest.param("script", marks=slow)]
MILLION = 2**20


def assert_rounding_only(run, model, x):
    """Against float64, with a few times PyTorch's own error, or else a few last digits."""
    results = zip(run(x), eager(model, x), eager(model, x.double()), strict=True)
    for index, (ours, theirs, exact) in enumerate(results):
        own_error = max((theirs - exact).abs().max(), 2e-7 * exact.abs().max())
        assert (ours - exact).abs().max() <= 8 * own_error, f"output {index}"


class Sums(nn.Module):
    def forward(self, x):
        rows = x.transpose(1, 2)
        return (
            x.mean(),
            x.mean(1),
            x.sum(1),
            rows.sum(2),
            x.cumsum(1),
            x.std(1),
            x.var([0, 1]),
            x.norm(2, 1),
            x.norm(1, 1),
            x.logsumexp(1),
            x.softmax(1),
            functional.adaptive_avg_pool1d(rows, 1),
            functional.instance_norm(rows),
            functional.group_norm(rows, 1),
        )


@pytest.mark.parametrize("route", ROUTES)
def test_a_million_terms_are_summed_without_drift(tmp_path, only_route, route):
    only_route(route)
    run = export(tmp_path, Sums(), torch.rand(2, 9, 3), dynamic_axes={"x": {1: "length"}}).open()

    for x in (torch.rand(2, 300, 3), 0.7 + torch.rand(2, MILLION, 3) / 50):
        assert_rounding_only(run, Sums(), x)


@slow
@pytest.mark.parametrize("route", ROUTES)
def test_so_are_those_of_a_fixed_size(tmp_path, only_route, route):
    only_route(route)
    run = export(tmp_path, Sums(), torch.rand(1, MILLION, 2)).open()

    assert_rounding_only(run, Sums(), 0.7 + torch.rand(1, MILLION, 2) / 50)


class Ranges(nn.Module):
    def forward(self, x):
        length = x.shape[0]
        return (
            torch.arange(0, length, 0.1, dtype=x.dtype),
            torch.arange(0.3, length, 0.7, dtype=x.dtype),
            torch.arange(length, dtype=x.dtype) + x,
        )


@pytest.mark.parametrize("route", ROUTES)
def test_a_range_with_a_fractional_step_does_not_drift(tmp_path, only_route, route):
    only_route(route)
    run = export(tmp_path, Ranges(), torch.rand(9), dynamic_axes={"x": {0: "length"}}).open()

    for length in (*range(1, 60), MILLION // 10):
        assert_rounding_only(run, Ranges(), torch.rand(length))


SCATTERS = {
    "index_add": lambda x, at, rows: x.index_add(0, at, rows),
    "index_add across": lambda x, at, rows: x.t().index_add(1, at, rows.t()),
    "index_put": lambda x, at, rows: x.index_put((at,), rows, accumulate=True),
    "index_put twice": lambda x, at, rows: x.index_put((at, at % 8), rows[:, 0], accumulate=True),
    "put": lambda x, at, rows: x.put(at, rows[:, 0], accumulate=True),
    "scatter_add": lambda x, at, rows: x.scatter_add(0, at[:, None].expand_as(rows), rows),
    "bincount": lambda x, at, rows: torch.bincount(at, rows[:, 0], minlength=x.shape[0]),
    "embedding_bag": lambda x, at, rows: functional.embedding_bag(at[None], x, mode="sum"),
    **{
        f"scatter_reduce {how}": lambda x, at, rows, how=how: x.scatter_reduce(
            0, at[:, None].expand_as(rows), rows, how
        )
        for how in ("sum", "mean", "amax", "amin")
    },
    **{
        f"index_reduce {how}": lambda x, at, rows, how=how: x.index_reduce(0, at, rows, how)
        for how in ("mean", "amax")
    },
}


class Scatter(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, at, rows):
        return self.function(x, at, rows)


@pytest.mark.parametrize("route", ["dynamo", pytest.param("trace", marks=slow)])
@pytest.mark.parametrize(
    "name", [name if name == "index_add" else pytest.param(name, marks=slow) for name in SCATTERS]
)
def test_no_update_is_lost_between_threads(tmp_path, only_route, route, name):
    def graph(nodes, edges):
        return torch.rand(nodes, 32), torch.randint(nodes, (edges,)), torch.rand(edges, 32)

    only_route(route)
    model, axes = Scatter(SCATTERS[name]), {"x": {0: "nodes"}, "at": {0: "edges"}}
    outcome = export(tmp_path, model, *graph(6, 14), dynamic_axes=axes | {"rows": {0: "edges"}})
    if outcome.code and route != "dynamo":
        assert not list(outcome.workspace.output.glob("*.onnx"))
        return
    inputs = graph(200, 100_000)
    exact = eager(model, *(each.double() if each.is_floating_point() else each for each in inputs))
    expected = [each.float() for each in exact]
    torch.set_num_threads(4)
    run = outcome.open()
    for _ in range(30):
        torch.testing.assert_close(run(*inputs), expected, rtol=1e-4, atol=1e-4)
