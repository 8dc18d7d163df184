"""Holds an optimizer's step back until the weights have been copied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from offramp.errors import UsageError


def innermost(optimizer: Any) -> Optimizer:
    """Accelerate, Fabric and DeepSpeed wrap the optimizer that steps."""
    while (inner := getattr(optimizer, "optimizer", optimizer)) is not optimizer and inner:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__qualname__
        raise UsageError(f"`overlap` takes a torch.optim.Optimizer, and this is a {kind}.")
    return optimizer


def before_each_step(optimizer: Optimizer, wait: Callable[[], None]) -> None:
    """A step with a closure, such as Lightning's, waits only after its forward and backward."""

    def then_waiting(closure: Callable[[], Any]) -> Callable[[], Any]:
        def run() -> Any:
            loss = closure()
            wait()
            return loss

        return run

    def hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": then_waiting(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], then_waiting(args[1])), kwargs
        wait()
        return None

    optimizer.register_step_pre_hook(hook)
