"""Every private API that the pipeline uses. A test fails when one of them moves."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config as shape_config
from onnxscript.rewriter import MatchResult
from onnxscript.rewriter._matcher import SimplePatternMatcher
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.export import ExportedProgram, _patches, _unlift, exported_program
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv
from torch.onnx._internal._lazy_import import onnxscript_apis  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.printers import PythonPrinter

from offramp.snapshot.origin import origin
from offramp_service.pipeline.refusal import place

_SYMBOLIC = re.compile(r"/torch/(fx/experimental/|__init__\.py)|/pipeline/internals\.py")

require: Callable[[Any], None] = torch._check
"""Make torch.export assume something of a size, and its program check that."""


class OperatorMode(TorchDispatchMode):
    """Sees every ATen operator that runs while it is entered."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(getattr(func, "overloadpacket", func).__name__, func, args, kwargs or {})

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


@contextmanager
def autograd_functions_inlined() -> Iterator[None]:
    """Run an `autograd.Function` as plain code, which a trace can hold.

    Reentrant activation checkpointing is one such function.
    """

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.setup_context is not _SingleLevelFunction.setup_context:
            return function.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return function.forward(context, *args, **kwargs)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


@contextmanager
def autocast_disabled() -> Iterator[None]:
    """Make `torch.autocast` blocks inside a model compute in the weights' own precision."""
    enter: Any = torch.autocast.__enter__

    def enter_disabled(block: Any) -> Any:
        block._enabled = False
        return enter(block)

    with mock.patch.object(torch.autocast, "__enter__", enter_disabled):
        yield


@contextmanager
def symbolic_sizes() -> Iterator[None]:
    """Let torch.export keep an axis dynamic at size 1, and along an LSTM or a GRU."""
    with (
        shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    ):
        yield


@contextmanager
def linear_in_weights() -> Iterator[None]:
    """Mend two steps of torch.export whose time grows with the square of the number of weights."""

    def assign(original: Any, value: Any, module: Any, target: str, *args: Any, **kw: Any) -> None:
        # It searches every parent's children for copies that only `unflatten` makes.
        *path, field = target.split(".")
        for name in path:
            if not hasattr(module, name):
                setattr(module, name, torch.nn.Module())
            module = getattr(module, name)
        original(value, module, field, *args, **kw)

    def populate(original: Any, metadata: Any, module: Any, signature: Any) -> None:
        # It reads these two properties for each weight, and each read walks all of the weights.
        read_once = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        original(metadata, module, read_once)

    with ExitStack() as stack:
        for owner, name, quicker in (
            (_unlift, "_assign_attr", assign),
            (exported_program, "_populate_param_buffer_metadata_to_new_gm", populate),
        ):
            if original := getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, partial(quicker, original)))
        yield


@contextmanager
def linear_in_nodes() -> Iterator[None]:
    """For a pattern with several outputs, onnxscript indexes the whole graph at every node.

    Let it do so only at a node whose operator the pattern starts with.
    """
    search: Any = SimplePatternMatcher.match

    def match(matcher: Any, model: Any, graph: Any, node: Any, **options: Any) -> Any:
        if not matcher.pattern.has_single_output_node:
            start = matcher.pattern.output_nodes[0].op_identifier()
            if start is not None and start[1] != node.op_type:
                return MatchResult().fail("The pattern starts with another operator.")
        return search(matcher, model, graph, node, **options)

    with mock.patch.object(SimplePatternMatcher, "match", match):
        yield


_translations = cache(onnxscript_apis.get_torchlib_ops)


@contextmanager
def translations_listed_once() -> Iterator[None]:
    """To list its translations, onnxscript parses the source of some 500, in every export.

    The list is kept, and not torch's table, which depends on the operators that a model has loaded.
    """
    with mock.patch.object(onnxscript_apis, "get_torchlib_ops", _translations):
        yield


def drop_assumptions(program: ExportedProgram) -> None:
    """Make a program check only its inputs' ranks, fixed sizes, shared axes and ranges."""
    program._guards_code = []


@dataclass(frozen=True)
class Assumption:
    """Something that was true of the sizes while torch.export ran, and that steered the model."""

    axes: frozenset[str]
    holds: Callable[[Mapping[str, int]], bool]
    where: str
    incidental: bool = False
    """An operator excluded one size, to settle a broadcast or a stride. The model did not ask."""


@contextmanager
def assumptions_of(
    shapes: list[tuple[int | str, ...]],
) -> Iterator[Callable[[ExportedProgram], list[Assumption]]]:
    """Watch an export, whose inputs have `shapes`. Gives a function that reads its assumptions."""
    stacks: dict[Any, traceback.StackSummary] = {}
    record = ShapeEnv._log_guard

    def locate(environment: Any, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> Any:
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        stacks.setdefault(guard, frames)
        return record(environment, prefix, guard, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "_log_guard", locate):
        yield lambda program: _assumptions(program, shapes, stacks)


def _assumptions(
    program: ExportedProgram, shapes: list[tuple[int | str, ...]], stacks: dict[Any, Any]
) -> list[Assumption]:
    values = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    environment = None
    for value in values.values():
        if mode := getattr(value, "fake_mode", None):
            environment = mode.shape_env
    if environment is None:
        return []
    axis_of = {}
    for symbol, sources in environment.var_to_sources.items():
        # The source of a size reads L['tensors'][index].size()[dim].
        index = getattr(getattr(sources[0], "base", None), "index", None) if sources else None
        if isinstance(index, int) and isinstance(axis := shapes[index][sources[0].idx], str):
            axis_of[symbol] = axis
    return [
        _compile(guard, axis_of, stacks.get(guard, []))
        for guard in dict.fromkeys(guard.expr for guard in environment.guards)
        if guard.free_symbols and guard.free_symbols <= axis_of.keys()
    ]


def _compile(guard: Any, axis_of: dict[Any, str], innermost_first: Any) -> Assumption:
    code = compile(PythonPrinter().doprint(guard), "<guard>", "eval")
    names = {str(symbol): axis_of[symbol] for symbol in guard.free_symbols}
    functions = dict(SYMPY_INTERP)

    def holds(sizes: Mapping[str, int]) -> bool:
        try:
            return bool(eval(code, functions, {name: sizes[axis] for name, axis in names.items()}))
        except ArithmeticError:
            return False

    asker = next(
        (f.filename for f in innermost_first if not _SYMBOLIC.search(f.filename)), __file__
    )
    incidental = getattr(guard, "rel_op", "") == "!=" and origin(asker) == "runtime"
    return Assumption(
        frozenset(names.values()), holds, place(reversed(innermost_first)), incidental
    )
