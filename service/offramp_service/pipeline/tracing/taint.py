"""Follows the inputs through a trace, to find where Python reads what a trace cannot record."""

from __future__ import annotations

import ast
import linecache
import operator
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from offramp.snapshot.nesting import leaves, map_tensors
from offramp.snapshot.origin import origin
from offramp_service.pipeline.internals import Assumption
from offramp_service.pipeline.model.signature import Sizes, Tensors
from offramp_service.pipeline.refusal import place
from offramp_service.pipeline.validation.observe import tensors_in

_TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__float__", "__contains__", "__array__", "item", "tolist", "numpy"}
    | {"equal", "allclose", "is_nonzero"}
)
_SIZE_TO_PYTHON = frozenset({"__len__", "__iter__", "unbind"})
_SIZES = frozenset({"size", "numel", "shape"})
_BLANKS = frozenset({"new_zeros", "new_ones", "new_empty", "zeros_like", "ones_like", "empty_like"})
_FIRST_ONLY = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_SELECTIONS = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"})
_PLUMBING = re.compile(
    r"/offramp_service/pipeline/|/torch/(overrides|_tensor|nn/modules/container).py"
)
_COMPARISONS = {name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")}


class _Depends(IntEnum):
    """What about a tensor depends on the values of the inputs."""

    NOTHING = 0
    VALUES = 1
    SHAPE = 2


class TaintTracker(TorchFunctionMode):
    """TracerWarnings also fire for sizes and weights, so this follows the inputs' values."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.escape: list[traceback.FrameSummary] | None = None
        """The stack at the first place where Python read a value that depends on the inputs."""
        self.assumptions: list[Assumption] = []
        """Guessed from comparisons of a size with a number."""
        self._sizes = sizes
        self._depends = WeakTensorKeyDictionary()
        self._indices: list[tuple[Tensor, traceback.StackSummary]] = []

    @contextmanager
    def __call__(self, inputs: Tensors) -> Iterator[None]:
        for tensor in inputs:
            self._depends[tensor] = _Depends.VALUES
        with self, mock.patch.object(torch, "cond", _both_branches):
            yield
        self._settle_index([])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = list(tensors_in((args, *(kwargs or {}).values())))
        if name != "__index__":
            self._settle_index(given)
        sources = given[:1] if name in _FIRST_ONLY else given
        level = max(map(self._level, sources), default=0)
        if not level:
            self._note_comparison(name.strip("_"), args)
        elif name == "__index__":
            self._indices.append((args[0], traceback.extract_stack()))
        elif name in _TO_PYTHON or (name in _SIZE_TO_PYTHON and level == _Depends.SHAPE):
            self._note_escape(traceback.extract_stack())
        elif level == _Depends.SHAPE or not (name in _SIZES or name in _BLANKS):
            changed = [args[0]] if name == "__setitem__" else list(tensors_in(result))
            written = [t._base for t in changed if any(t is other for other in given)]
            for tensor in tensors_in([changed, written]):
                is_ragged = tensor.dim() and (level == _Depends.SHAPE or _selects(name, args))
                self._depends[tensor] = _Depends.SHAPE if is_ragged else _Depends.VALUES
        return result

    def _level(self, tensor: Tensor) -> _Depends:
        """A view sees what was written to its base, even after the view was made."""
        base = tensor._base
        written = base is not None and base in self._depends
        level: _Depends = self._depends.get(tensor, _Depends(written))
        return level

    def _settle_index(self, given: list[Tensor]) -> None:
        """torch's argument parser calls `__index__` too, but then passes the tensor on, traced."""
        for tensor, stack in self._indices:
            now = _caller(traceback.extract_stack())
            if _caller(stack) != now or not any(tensor is other for other in given):
                self._note_escape(stack)
        self._indices.clear()

    def _note_escape(self, stack: traceback.StackSummary) -> None:
        caller = _caller(stack)
        if not (self.escape or origin(caller.filename) == "runtime" or _only_checks(caller)):
            self.escape = list(stack)

    def _note_comparison(self, name: str, args: Any) -> None:
        if name not in _COMPARISONS or len(args) != 2 or type(args[1]) is not int:
            return
        if not isinstance(args[0], Tensor) or args[0].dim() or args[0].dtype != torch.int64:
            return
        if origin(_caller(traceback.extract_stack()).filename) != "user":
            return
        compare, seen, limit = _COMPARISONS[name], int(args[0].item()), args[1]
        for axis, size in self._sizes.items():
            if size and seen and seen % size == 0:

                def holds(sizes: Sizes, axis: str = axis, factor: int = seen // size) -> bool:
                    return bool(compare(sizes[axis] * factor, limit) == compare(seen, limit))

                self.assumptions.append(Assumption(frozenset({axis}), holds, place()))


def _both_branches(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """A trace has no branches, but the two sides of a `torch.cond` have equal shapes."""
    chosen = pred.reshape(()) if isinstance(pred, Tensor) else torch.tensor(pred)
    others = (leaf for _, leaf in leaves(false_fn(*operands)))
    return map_tensors(true_fn(*operands), lambda t: torch.where(chosen, t, next(others)))


def _selects(name: str, args: Any) -> bool:
    if name == "__getitem__":
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _SELECTIONS or (name == "where" and len(args) == 1)


def _caller(stack: traceback.StackSummary) -> traceback.FrameSummary:
    """The frame that made the call which is being tracked."""
    return next(frame for frame in reversed(stack) if not _PLUMBING.search(frame.filename))


def _only_checks(frame: traceback.FrameSummary) -> bool:
    """Whether the line is an `assert`, or an `if` that only raises: no other result hides there."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert | ast.If):
            raises = isinstance(node, ast.Assert) or _always_raises(node.body)
            if node.test.lineno <= (frame.lineno or 0) <= (node.test.end_lineno or 0):
                return raises
    return False


def _always_raises(body: list[ast.stmt]) -> bool:
    inner = (node for statement in body for node in ast.walk(statement))
    leaves_early = any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inner)
    return isinstance(body[-1], ast.Raise) and not leaves_early
