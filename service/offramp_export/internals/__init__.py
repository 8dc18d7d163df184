"""The private APIs that the pipeline uses. A test fails when one of them moves."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config as shape_config
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.export import ExportedProgram, _patches
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Patch = AbstractContextManager[Any]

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


unobserved: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
"""Hide the operators of a block from every `OperatorMode`."""


def autograd_functions_inlined() -> Patch:
    """Run an `autograd.Function` as plain code, which a trace can hold.

    Reentrant activation checkpointing is one such function.
    """

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if function.setup_context is not _SingleLevelFunction.setup_context:
            return function.forward(*args, **kwargs)
        context: Any = FunctionCtx()
        context.needs_input_grad = (False,) * len(args)
        return function.forward(context, *args, **kwargs)

    return mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply))


def autocast_disabled() -> Patch:
    """Make `torch.autocast` blocks inside a model compute in the weights' own precision."""
    enter: Any = torch.autocast.__enter__

    def enter_disabled(block: Any) -> Any:
        block._enabled = False
        return enter(block)

    return mock.patch.object(torch.autocast, "__enter__", enter_disabled)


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
def backward_passes() -> Iterator[list[traceback.StackSummary]]:
    """Collect the stack of each call into the autograd engine."""
    stacks, run = [], vars(torch.autograd)["_engine_run_backward"]

    def noted(*args: Any, **kwargs: Any) -> Any:
        stacks.append(traceback.extract_stack())
        return run(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", noted):
        yield stacks


def idle_moves_skipped() -> Patch:
    """A `forward` may move a layer to the dtype that it has. torch.export cannot follow that."""
    move: Any = torch.nn.Module.to

    def to(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        dtype = torch._C._nn._parse_to(*args, **kwargs)[1]
        floats = (t for t in (*module.parameters(), *module.buffers()) if t.is_floating_point())
        return module if all(dtype in (None, t.dtype) for t in floats) else move(module, dtype)

    return mock.patch.object(torch.nn.Module, "to", to)


def traced_value(size: int | torch.SymInt) -> int:
    """What a size is for the example, without assuming anything of it. Unknown counts as 1."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return 1 if hint is None else int(hint)


def searched_length(found: Any) -> int | None:
    """During an export, if `found` is what `nonzero` gave for a vector of a fixed length: that."""
    if not isinstance(found, torch.Tensor) or (mode := get_proxy_mode()) is None:
        return None
    slot = get_proxy_slot(found, mode.tracer, None)
    if slot is None or slot.proxy.node.target is not torch.ops.aten.nonzero.default:
        return None
    vector: Any = slot.proxy.node.args[0]
    length, *others = vector.meta["val"].shape
    return length if type(length) is int and not others else None


def drop_assumptions(program: ExportedProgram) -> None:
    """Make a program check only its inputs' ranks, fixed sizes, shared axes and ranges."""
    program._guards_code = []


_tracing_state = torch._C._get_tracing_state


@contextmanager
def tracing_paused() -> Iterator[None]:
    """Keep what happens here out of a `torch.jit.trace`. Sizes are plain numbers again."""
    state = _tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def tracing_denied(when: Callable[[], bool]) -> Patch:
    """Tell code that asks whether it is being traced that it is not, whenever `when` says so."""

    def unless_denied(ask: Callable[[], Any], denial: Any) -> Any:
        return denial if when() else ask()

    return mock.patch.multiple(
        torch._C,
        _is_tracing=partial(unless_denied, torch._C._is_tracing, False),
        _get_tracing_state=partial(unless_denied, _tracing_state, None),
    )


class ScriptCall:
    """A compiled function or method, in the form that a `TorchFunctionMode` expects."""

    def __init__(self, call: Callable[..., Any], script: Any) -> None:
        self._call, self._script = call, script
        owner = getattr(script, "owner", None)
        self.__name__ = f"script {script.name if owner else script.qualified_name} {hash(owner)}"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(type(self._script), "__call__", self._call):
            return self._script(*args, **kwargs)

    def graph(self) -> str:
        """Its operators, with those of the functions that it calls."""
        return str(self._script.inlined_graph)


@contextmanager
def script_calls_seen() -> Iterator[None]:
    """Show calls of TorchScript code to the current `TorchFunctionMode`, as one function each."""

    def through_mode(call: Any) -> Any:
        def dispatch(script: Any, *args: Any, **kwargs: Any) -> Any:
            function = ScriptCall(call, script)
            if not torch._C._is_torch_function_mode_enabled():
                return function(*args, **kwargs)
            with torch.overrides._pop_mode_temporarily() as mode:
                return mode.__torch_function__(function, (), args, kwargs)

        return dispatch

    with ExitStack() as stack:
        for kind in (torch.jit.ScriptFunction, torch.ScriptMethod):
            call = through_mode(vars(kind)["__call__"])
            stack.enter_context(mock.patch.object(kind, "__call__", call))
        yield
