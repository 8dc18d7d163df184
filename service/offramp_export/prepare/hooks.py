"""Gives the rebuilt model the hooks that the trainer had on all modules."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from offramp.snapshot.nesting import leaves
from offramp.snapshot.rebuild.absent import is_absent

Hook = tuple[bool, bool, Any]


def install(model: nn.Module, hooks: Sequence[Hook], run_example: Callable[[], object]) -> None:
    """They go on each module and not on all, since the artifacts are modules too.

    Hooks that only log are left out: they would tie the export to a logger, and stop a trace.
    """
    for before, with_kwargs, hook in reversed(hooks):
        if not is_absent(hook) and not _only_observes(
            model, before, with_kwargs, hook, run_example
        ):
            _register(model, before, with_kwargs, hook)


def _register(
    model: nn.Module, before: bool, with_kwargs: bool, hook: Any
) -> list[RemovableHandle]:
    modules = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    registers = (
        m.register_forward_pre_hook if before else m.register_forward_hook for m in modules
    )
    return [register(hook, prepend=True, with_kwargs=with_kwargs) for register in registers]


def _only_observes(
    model: nn.Module, before: bool, with_kwargs: bool, hook: Any, run_example: Callable[[], object]
) -> bool:
    if not _returns_nothing(hook):
        return False
    writes = []

    def tried(module: nn.Module, *values: Any) -> None:
        tensors = [leaf for _, leaf in leaves(values) if isinstance(leaf, Tensor)]
        tensors += module.parameters(recurse=False)
        earlier = [(tensor._version, tensor.clone()) for tensor in tensors]
        with suppress(Exception):  # Its logger has stayed behind.
            hook(module, *values)
        for tensor, (version, copy) in zip(tensors, earlier, strict=True):
            writes.append(tensor._version != version or not torch.equal(tensor, copy))

    handles = _register(model, before, with_kwargs, tried)
    with suppress(Exception):  # The example's own run will report that.
        run_example()
    for handle in handles:
        handle.remove()
    return not any(writes)


def _returns_nothing(hook: Any) -> bool:
    function = inspect.unwrap(getattr(hook, "func", hook))
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and all(
        step.argrepr == "None" or (previous.argrepr == "None" and not step.is_jump_target)
        for previous, step in pairwise(dis.get_instructions(code))
        if step.opname in ("RETURN_VALUE", "RETURN_CONST")
    )
