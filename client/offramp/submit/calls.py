"""Sees the calls that training code makes to a model, through its wrappers and `torch.compile`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.interception import Interception
from offramp.snapshot.weights import wrappers

After = Callable[[Any], None]
"""Takes the result of a call."""
Before = Callable[[nn.Module, Call], After | None]
"""Takes the observed module and the arguments of a call that is about to be made."""

_unobserved = ContextVar("unobserved", default=False)


@contextmanager
def unobserved() -> Iterator[None]:
    token = _unobserved.set(True)
    try:
        yield
    finally:
        _unobserved.reset(token)


@dataclass(frozen=True)
class _Target:
    """Keeps the wrappers out of the compiler's sight, which fails on meeting its own."""

    model: nn.Module
    inner: nn.Module


class Observer:
    """Reports the outermost call to any of its modules, and none of those that this call makes."""

    def __init__(self, before: Before) -> None:
        self.sees_training = False
        """Whether calls in training mode are reported too. Otherwise they cost one test."""
        self.has_trained = False
        """Set by each call in training mode."""
        self._interceptions: list[Interception] = []
        self._is_busy, self._turn = False, threading.Lock()
        # The model's own code stays compiled, and ours is not.
        self._observe: Any = torch.compiler.disable(Observer._observe_call, recursive=False)
        self._report: Any = torch.compiler.disable(before)
        self._finish: Any = torch.compiler.disable(lambda after, result: after(result))

    def add(self, model: nn.Module, method: str = "forward") -> None:
        owner, name = wrappers.located(model, method)
        *outer, inner = wrappers.layers(owner)
        targets = [(inner, name)]
        if name == "forward":
            # `__call__` is looked up on the class, but calls these, which run the hooks.
            targets += [
                (layer, name)
                for layer in (*outer, inner)
                for name in ("_call_impl", "_compiled_call_impl")
                if getattr(layer, name, None) is not None
            ]
        around = functools.partial(self._around, _Target(model, inner))
        self._interceptions += [Interception(owner, name, around) for owner, name in targets]

    def remove(self) -> None:
        while self._interceptions:
            self._interceptions.pop().remove()

    def _around(self, target: _Target, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if target.inner.training and not self.sees_training:
            self.has_trained = True
            return method(*args, **kwargs)
        if self._is_busy or torch._C._is_tracing():
            return method(*args, **kwargs)
        if torch.compiler.is_compiling() and not _graph_may_break():
            return method(*args, **kwargs)
        return self._observe(self, target, method, args, kwargs)

    def _observe_call(
        self, target: _Target, method: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if _is_redirected(target.inner) or _unobserved.get():
            return method(*args, **kwargs)
        with self._turn:  # DataParallel's replicas come at once, each on a thread.
            was_busy, self._is_busy = self._is_busy, True
        if was_busy:
            return method(*args, **kwargs)
        try:
            after = self._report(target.model, (args, kwargs))
            result = method(*args, **kwargs)
            if after is not None:
                self._finish(after, result)
            return result
        finally:
            self._is_busy = False


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP and FSDP, Lightning calls the module with `forward` swapped for the step."""
    return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"


def _graph_may_break() -> bool:
    """Observing a call takes a graph break, which `fullgraph=True` and exporters make an error."""
    from torch._dynamo.symbolic_convert import tls

    compiler = getattr(tls, "current_tx", None)
    return compiler is not None and not (
        compiler.one_graph or getattr(compiler, "error_on_graph_break", False)
    )


# What `torch.compiler.assume_constant_result` sets. Calling that here would import the compiler.
vars(_graph_may_break)["_dynamo_marked_constant"] = True
