"""A Python loop over a dynamic axis becomes a loop in the graph."""

import itertools
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from offramp_export.formats.onnx import convert
from tests.export.cases.case import SEQUENCE
from tests.export.harness import assert_matches, export

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 6)


class Stacks(Recurrent):
    def forward(self, x, **ignored):
        state, outputs = torch.zeros_like(x[:, 0]), []
        for time in range(x.shape[1]):
            state = torch.tanh(self.cell(state) + x[:, time])
            outputs.append(state)
        return torch.stack(outputs, dim=1)


class FillsBackwards(Recurrent):
    def forward(self, x):
        out, state = torch.zeros_like(x), (x.mean(1), x.amax(1))
        for time in reversed(range(x.size(1))):
            state = state[1].tanh(), self.cell(state[0]) + x[:, time]
            out[..., time, :] = state[1]
            latest = state[0] * 2
        return out, latest


class ReadsWhatItWrote(Recurrent):
    def forward(self, x):
        steps = x.transpose(0, 1).clone()
        for time in range(1, len(steps)):
            steps[time] += self.cell(steps[time - 1]).tanh()
        return steps


class Chunks(Recurrent):
    def forward(self, x):
        padded = nn.functional.pad(x, (0, 0, 0, -x.shape[1] % 4)).unflatten(1, (-1, 4))
        state, pieces = x[:, :1], [x[:, :1]]
        for chunk in range(padded.shape[1]):
            for _ in range(2):
                state = self.cell(state).tanh()
            pieces.append(padded[:, chunk] + state)
        return torch.cat(pieces, 1)


class Nested(Recurrent):
    def forward(self, x):
        total = torch.zeros(6)
        for row in range(x.shape[0]):
            for time in range(0, x.shape[1], 2):
                total = self.cell(total).tanh() + x[row, time]
        return total


class Counts(Recurrent):
    """One traced turn would always see the count at 1."""

    def forward(self, x, **ignored):
        state, count = x[:, 0], 0
        for time in range(x.shape[1]):
            count = count + 1
            state = state * (0.5 if count < 3000 else 0.1) + x[:, time]
        return state


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(6, 3)
        self.experts = nn.ModuleDict({f"expert_{n}": nn.Linear(6, 6) for n in range(3)})

    def forward(self, x):
        rows = x.flatten(0, 1)
        chosen = nn.functional.one_hot(self.router(rows).argmax(1), 3)
        out, used = torch.zeros_like(rows), (chosen.sum(0) > 0).nonzero()
        for expert in used:
            (own,) = torch.where(chosen[:, expert[0]])
            out.index_add_(0, own, self.experts[f"expert_{expert[0]}"](rows[own]))
            out = out * 1.5  # It must not run for an expert that got nothing.
        return out


@pytest.fixture(autouse=True)
def _no_other_route(monkeypatch):
    monkeypatch.setattr(convert, "ROUTES", {"dynamo": convert.ROUTES["dynamo"]})


@pytest.mark.parametrize(
    "kind", [Stacks, FillsBackwards, ReadsWhatItWrote, Chunks, Nested, Experts]
)
def test_a_loop_runs_as_often_as_its_input_asks(tmp_path, kind):
    model = kind()
    outcome = export(tmp_path, model, torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)

    assert "Loop" in {node.op_type for node in onnx.load(outcome.path()).graph.node}
    assert not outcome.report.warnings
    for shape in ((1, 1, 6), (3, 2, 6), (2, 77, 6)):
        assert_matches(outcome.open(), model, torch.randn(shape))


class SkipsTheStart(Recurrent):
    def forward(self, x):
        later = []
        for time in range(9, x.shape[1]):
            later.append(self.cell(x[:, time]))
        return torch.stack(later, 1).sum(1) if later else x[:, 0]


def test_asking_whether_a_loop_collected_anything_is_a_branch_on_its_turns(tmp_path):
    model, x = SkipsTheStart(), torch.randn(2, 14, 6)
    outcome = export(tmp_path, model, x, dynamic_axes="auto")

    assert "The files take 'length' only from 10" in outcome.report.warnings[0]
    for length in (10, 50):
        assert_matches(outcome.open(), model, torch.randn(3, length, 6))


def test_a_captured_models_loop_is_kept_and_its_graph_reused(apart, tmp_path):
    first = apart.export(tmp_path, Stacks(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)
    model = Stacks()
    later = apart.export(tmp_path, model, torch.randn(2, 5, 6), dynamic_axes=SEQUENCE, after=first)

    assert later.report.graph_reused
    assert_matches(later.open(), model, torch.randn(3, 40, 6))


def test_a_loop_that_counts_in_python_is_not_taken_for_one_turn(tmp_path):
    outcome = export(tmp_path, Counts(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)

    assert outcome.code == "size_dependent_branch"


def test_the_models_own_code_is_put_back(tmp_path):
    before = Stacks.forward.__code__
    export(tmp_path, Stacks(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)

    assert Stacks.forward.__code__ is before


class Selects(Recurrent):
    def forward(self, x, **ignored):
        return self.cell(x) * len(x[x > 1e5])


@pytest.mark.parametrize("kind", [Experts, Selects])
def test_what_only_the_rewritten_code_keeps_is_not_frozen_into_a_trace(tmp_path, kind):
    outcome = export(tmp_path, kind(), torch.randn(2, 5, 6), formats=("torchscript",))

    assert outcome.code == "value_dependent_branch"


def test_a_program_that_unrolls_a_loop_is_probed_where_it_takes_another_turn(tmp_path):
    class Blocks(Recurrent):
        def forward(self, x):
            for _ in range(x.shape[1] // 3000 + 1):
                x = self.cell(x)
            return x

    options = {"dynamic_axes": SEQUENCE, "formats": ("pt2",)}
    assert (
        export(tmp_path, Blocks(), torch.randn(2, 5, 6), **options).code == "size_dependent_branch"
    )


class Recent(Recurrent):
    def forward(self, x, **ignored):
        outputs = []
        for time in range(x.shape[1]):
            outputs.append(self.cell(x[:, time]))
        return torch.stack(outputs[-2048:]).mean(0)


class Ticks(Recurrent):
    def tick(self, state):
        self.ticks += 1
        return state * 0 if self.ticks % 4096 == 0 else state

    def forward(self, x, **ignored):
        state, self.ticks = x[:, 0], 0
        for time in range(x.shape[1]):
            state = self.tick(state / 2 + x[:, time])
        return state


class BranchBehindABranch(Stacks):
    def forward(self, x, **ignored):
        length = x.shape[1]
        return super().forward(x) * (2 if length > 20 and length % 700 == 0 else 1)


@pytest.mark.parametrize("kind", [Recent, Ticks, BranchBehindABranch])
def test_one_turn_hides_nothing_that_happens_only_after_many(tmp_path, kind):
    outcome = export(tmp_path, kind(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)

    assert outcome.code == "size_dependent_branch"


TICKS = 0


def _in_a_global():
    global TICKS
    TICKS = 0
    return _tick


def _tick():
    global TICKS
    TICKS += 1
    return TICKS


def _in_a_closure():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


class _InAnObject:
    def __init__(self, count=0):
        self.count = count

    def __call__(self):
        self.count += 1
        return self.count


class _InAClass:
    def __init__(self):
        _InAClass.count = 0

    def __call__(self):
        _InAClass.count += 1
        return _InAClass.count


@pytest.mark.parametrize(
    "counter",
    [
        _in_a_global,
        _in_a_closure,
        _InAnObject,
        _InAClass,
        lambda: _InAnObject(np.zeros(())),
        lambda: _InAnObject(torch.zeros(())),
        lambda: partial(next, itertools.count()),
    ],
    ids=["global", "closure", "object", "class", "array", "tensor", "iterator"],
)
def test_a_count_that_a_called_function_keeps_is_not_frozen(tmp_path, counter):
    class Calls(Recurrent):
        def forward(self, x):
            state, tick = x[:, 0], counter()
            for time in range(x.shape[1]):
                state = state / 2 + x[:, time] * (1 - 2 * (tick() > 4096) * 1.0)
            return state

    outcome = export(tmp_path, Calls(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)
    assert outcome.code == "size_dependent_branch"


def test_a_method_with_a_private_name_is_left_as_it_is(tmp_path):
    class Private(Recurrent):
        def __twice(self, x):
            return x * 2

        def forward(self, x):
            for _ in range(len(self.cell.bias) // 3):
                x = self.__twice(x)
            return x

    outcome = export(tmp_path, model := Private(), torch.randn(2, 5, 6), dynamic_axes=SEQUENCE)
    assert_matches(outcome.open(), model, torch.randn(3, 7, 6))
