"""The private APIs that the pipeline leans on still do what it needs."""

import cProfile
import operator
import pstats

import onnx_ir as ir
import onnxscript.optimizer
import pytest
import torch
from torch.export import Dim

from offramp_export import internals
from offramp_export.internals import guards, speed, symbolic


class Branch(torch.nn.Module):
    def forward(self, *tensors):
        internals.require(tensors[0].shape[0] <= 50)
        return tensors[0] * (2 if tensors[0].shape[0] % 7 == 0 else 1)


def test_an_export_tells_its_assumptions_and_their_lines():
    with internals.symbolic_sizes(), guards.assumptions_of([("n",)]) as read:
        program = torch.export.export(
            Branch(), (torch.ones(1),), dynamic_shapes=(({0: Dim.AUTO},),)
        )

    bound, branch = read(program)
    assert [bound.holds({"n": n}) for n in (50, 51)] == [True, False]
    assert [branch.holds({"n": n}) for n in (13, 14)] == [True, False]
    assert (branch.where, branch.incidental) == (" (test_internals.py:20)", False)
    internals.drop_assumptions(program)
    assert program.module()(torch.ones(14)).sum() == 14


def test_autograd_functions_and_autocast_run_as_plain_code_and_are_restored():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.autocast("cpu", torch.bfloat16):
                return x @ x

    x = torch.ones(2, 2, requires_grad=True)
    with internals.autograd_functions_inlined(), internals.autocast_disabled():
        inside = Double.apply(x)
    after = Double.apply(x)

    assert (inside.grad_fn.name(), inside.dtype) == ("MmBackward0", torch.float32)
    assert (after.grad_fn.name(), after.dtype) == ("DoubleBackward", torch.bfloat16)


def test_an_operator_mode_sees_operators_by_name():
    names = []

    class Names(internals.OperatorMode):
        def run(self, name, operator, args, kwargs):
            names.append(name)
            return operator(*args, **kwargs)

    with Names():
        torch.ones(2).sin()

    assert names == ["ones", "sin"]


def test_decomposing_a_program_does_not_walk_all_weights_for_each_one():
    def walks(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(layers)))
        program, x = torch.export.export(model, (torch.ones(2),)), torch.randn(2)
        with speed.linear_in_weights(), cProfile.Profile() as profile:
            decomposed = program.run_decompositions().module()
        torch.testing.assert_close(decomposed(x), model(x))
        calls = pstats.Stats(profile).get_stats_profile().func_profiles
        walking = {"inputs_to_parameters", "inputs_to_buffers", "_is_call_name"}
        return {name: calls[name].ncalls for name in walking & calls.keys()}

    assert walks(20) == walks(2) != {}


def test_remembering_arithmetic_on_sizes_gives_the_same_program_for_less_work():
    def exported():
        layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        model, sizes = torch.nn.Sequential(*[layer] * 3).eval(), {0: Dim.AUTO, 1: Dim.AUTO}
        with internals.symbolic_sizes(), cProfile.Profile() as profile:
            program = torch.export.export(model, (torch.ones(2, 3, 4),), dynamic_shapes=(sizes,))
        calls = pstats.Stats(profile).get_stats_profile().func_profiles["binary_magic_impl"]
        return str(program), program._guards_code, int(calls.ncalls.split("/")[0])

    *stock, stock_steps = exported()
    with speed.arithmetic_remembered():
        *ours, our_steps = exported()

    assert ours == stock
    assert our_steps < stock_steps / 3


def test_optimizing_does_not_walk_the_graph_for_each_node_and_still_finds_a_split():
    def optimize(nodes):
        chain = "\n".join(f"v{n + 1} = Sin(v{n})" for n in range(nodes))
        model = ir.from_onnx_text(f"""
            <ir_version: 10, opset_import: ["": 20]>
            g (float[4] v0) => (float[2] low, float[2] high)
            <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] four = {{4}}> {{
                {chain}
                high = Slice(v{nodes}, two, four, zero)
                low = Slice(v{nodes}, zero, two, zero)
            }}
        """)
        with speed.linear_in_nodes(), cProfile.Profile() as profile:
            onnxscript.optimizer.optimize_ir(model)
        assert {node.op_type for node in model.graph} == {"Sin", "Split"}
        return pstats.Stats(profile).total_calls

    assert optimize(400) < 4 * optimize(100)


def test_only_the_first_export_parses_the_translations():
    program = torch.export.export(torch.nn.ReLU(), (torch.ones(2),))
    for _ in range(2):
        with speed.translations_listed_once(), cProfile.Profile() as profile:
            model = torch.onnx.export(program, verbose=False).model
        assert [node.op_type for node in model.graph] == ["Relu"]

    parsed = pstats.Stats(profile).get_stats_profile().func_profiles.get("getsource")
    assert parsed is None or int(parsed.ncalls) < 20


def test_a_shape_follows_its_symbols_unless_values_decide_it_or_an_operator_fixes_one():
    sizes = symbolic.SymbolicSizes()
    length = sizes.symbol(16, 1)
    x = symbolic.SymbolicTensor((2, 3, length), torch.float32, None)

    [(_, _, pooled)] = sizes.shapes(torch.nn.functional.avg_pool1d, ((x, 3, 2), {}))
    condition = sizes.apply(operator.gt, pooled, 100)
    lookups = {length: operator.itemgetter("n")}
    assert [symbolic.evaluator(condition, lookups)({"n": n}) for n in (202, 203)] == [False, True]
    assert [gap({"n": 201}) for gap in symbolic.gaps_of(condition, lookups)] == [0]
    assert sizes.shapes(torch.nonzero, ((x,), {})) == [(None, 3)]
    assert sizes.shapes(torch.Tensor.unbind, ((x, 2), {})) is None
    assert sizes.shapes(torch.Tensor.flatten, ((x,), {})) == [(6 * length,)]


def twice(x):
    return x + x


@pytest.mark.filterwarnings("ignore")
def test_a_trace_can_be_paused_and_denied_and_shows_its_compiled_calls():
    compiled, seen = torch.jit.script(twice), []

    class Graphs(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append("aten::add" in func.graph())
            return func(*args)

    def function(x):
        with internals.tracing_paused():
            seen.append(type(x.shape[0]))
        with internals.tracing_denied(lambda: True):
            seen.append(torch.jit.is_tracing())
        with Graphs(), internals.script_calls_seen():
            return compiled(x)

    traced = torch.jit.trace(function, torch.ones(2), check_trace=False)

    assert seen == [int, False, True]
    assert traced(torch.ones(3)).tolist() == [2, 2, 2]
