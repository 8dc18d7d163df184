"""Writes a tape while a model is traced. It can also give Python other answers than the true."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from offramp.snapshot.nesting import leaves, map_tensors
from offramp_export.internals import ScriptCall, script_calls_seen, tracing_paused
from offramp_export.internals.arguments import substituted
from offramp_export.model.flat import FlatModel, as_tuple
from offramp_export.model.signature import Tensors
from offramp_export.reference.observe import tensors_in
from offramp_export.trace import markers
from offramp_export.trace.tape import (
    Count,
    Depends,
    Memory,
    Read,
    Stack,
    Step,
    Tape,
    Value,
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SIZES = _names("size shape numel nelement __len__")
"""The functions that give a tensor's sizes."""
PIECES = _names("unbind split chunk")
"""The functions whose number of results follows a size."""

_TO_PYTHON = _names(
    """__bool__ __int__ __index__ __float__ __complex__ __contains__ __array__ item tolist numpy
    equal allclose is_nonzero"""
)
_FROM_PYTHON = _names("tensor as_tensor new_tensor")
_LIKE_FIRST = re.compile(r"new_\w+|\w+_like")
_LIKE_SECOND = _names("to type_as expand_as view_as reshape_as")
_IN_PLACE = re.compile(r"[^_]\w*_|__(setitem|i(add|sub|mul|\w*div|mod|pow|and|x?or|[lr]shift))__")
_SELECTIONS = _names(
    """nonzero argwhere masked_select unique unique_consecutive bincount repeat_interleave one_hot
    _pack_padded_sequence _pad_packed_sequence nms"""
)
_SELECTION_IN_SCRIPT = re.compile(rf"::_?({'|'.join(_SELECTIONS)}|where|index|item)2?\(")
_COUNTS = {torch.int64: int, torch.int32: int, torch.bool: bool}
_PLUMBING = re.compile(
    r"/offramp_export/|/torch/(overrides|_tensor|nn/modules/(container|module)).py"
)

Answerer = Callable[[Read], Any]
"""Gives what Python is told, in place of the read's true answer."""


def truthful(read: Read) -> Any:
    """The answerer of an ordinary trace."""
    return read.answer


class Recorder(TorchFunctionMode):
    """Follows the inputs through one call. TracerWarnings cannot: they fire for weights too."""

    def __init__(self, answer: Answerer = truthful, emptied: Collection[Count] = ()) -> None:
        """`emptied` are selections that are to find nothing, whatever the values."""
        super().__init__()
        self._emptied = emptied
        self.tape = Tape()
        self._answer = answer
        self._values = WeakIdKeyDictionary()
        self._memories = WeakIdKeyDictionary()
        self._occurrences: Counter[tuple[Stack, int]] = Counter()
        self._indices: list[Read] = []

    @contextmanager
    def watching(self, flat: FlatModel) -> Iterator[None]:
        """Record the call of `flat` that a tracer makes inside this block."""

        def note_outputs(module: Any, inputs: Any, outputs: Any) -> None:
            with tracing_paused():
                self.tape.outputs = list(map(self._value, as_tuple(outputs)))

        with flat.watched_by(self._recording), flat.register_forward_hook(note_outputs):
            yield

    @contextmanager
    def _recording(self, inputs: Tensors) -> Iterator[None]:
        with tracing_paused():
            for index, tensor in enumerate(inputs):
                value = self._note(tensor, Depends.VALUES)
                value.dynamic, value.index = True, index
        with self, script_calls_seen(), mock.patch.object(torch, "cond", _both_branches):
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _FROM_PYTHON:  # A trace takes the tensors in a list for their numbers.
            args = [self._numbers(arg) if isinstance(arg, list | tuple) else arg for arg in args]
        result = func(*args, **kwargs)
        for number, index, dim in self._emptied:
            if number == len(self.tape.steps):
                result = _without_elements(result, index, dim)
        with tracing_paused():
            step = self._step(name, func, args, kwargs)
            if name != "__index__":
                self._settle_indices(step)
            if name in _TO_PYTHON:
                return self._read(step, result)
            self._note_results(step, result, args, kwargs)
            if name in PIECES:
                self._read(step, len(result))
        return result

    def _numbers(self, data: Any) -> Any:
        def number(tensor: Tensor) -> Any:
            return tensor if tensor.dim() else self.__torch_function__(Tensor.item, (), (tensor,))

        return substituted(data, number, Tensor)

    def _value(self, tensor: Tensor) -> Value:
        value: Value | None = self._values.get(tensor)
        if value is None:
            # `as_subclass` makes another tensor of the same elements, and no mode sees it.
            twin = self._memory(tensor).latest
            if twin and twin.dynamic and twin.shape == _shape(tensor):
                return twin
            value = self._note(tensor, Depends.VALUES if twin and twin.dynamic else Depends.NOTHING)
            value.constant = tensor
        return value

    def _memory(self, tensor: Tensor) -> Memory:
        try:
            owner: object = tensor.untyped_storage()
        except (RuntimeError, ValueError):  # It is sparse, lazy, or inside `vmap`.
            owner = tensor
        memory: Memory = self._memories.setdefault(owner, Memory())
        return memory

    def _note(self, tensor: Tensor, depends: Depends) -> Value:
        value = Value(_shape(tensor), tensor.dtype, depends, self._memory(tensor))
        if tensor.dtype in _COUNTS and not tensor.dim():
            with suppress(RuntimeError):  # Inside `vmap` a scalar has no one number.
                value.number = _COUNTS[tensor.dtype](tensor)
        self._values[tensor] = value.memory.latest = value
        return value

    def _step(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
        inputs: list[Value] = []

        def noted(tensor: Tensor) -> Value:
            inputs.append(self._value(tensor))
            return inputs[-1]

        arguments = substituted((tuple(args), kwargs), noted, Tensor)
        if name in SIZES or _LIKE_FIRST.fullmatch(name):
            sources = inputs[1:]
        else:
            sources = inputs[:1] if name in _LIKE_SECOND else inputs
        after = [value.memory.last_write for value in sources if value.memory.last_write]
        selects = _selects(name, func, inputs)
        step = Step(len(self.tape.steps), name, func, arguments, inputs, sources, after, selects)
        self.tape.steps.append(step)
        return step

    def _note_results(self, step: Step, result: Any, args: Any, kwargs: dict[str, Any]) -> None:
        dynamic = any(value.dynamic or value.depends_now for value in step.inputs)
        depends = max([Depends(dynamic), *(value.depends_now for value in step.sources)])
        ragged = any(value.ragged for value in step.inputs) or (
            step.selects and step.is_shaped_by_values
        )
        writes = _IN_PLACE.fullmatch(step.name) or kwargs.get("inplace") or "out" in kwargs
        results = args[:1] if step.name == "__setitem__" else list(tensors_in(result))
        for index, tensor in enumerate(results):
            value = self._note(tensor, depends)
            value.dynamic, value.ragged, value.step, value.index = dynamic, ragged, step, index
            if writes:
                value.memory.depends, value.memory.last_write = depends, step
            step.results.append(value)

    def _read(self, step: Step, answer: Any) -> Any:
        if step.name in PIECES:
            depends = Depends(step.inputs[0].dynamic)
        else:
            depends = max((value.depends_now for value in step.inputs), default=Depends.NOTHING)
        if not depends or not (frames := _model_frames()):
            return answer
        site = _site(frames)
        read = Read(step, answer, depends, *site, self._occurrences[site])
        if depends is Depends.SIZES and not read.is_truth:
            read.nearby = _integers_at_hand(frames[0])
        self._occurrences[site] += 1
        self.tape.reads.append(read)
        if step.name == "__index__":
            self._indices.append(read)
        return self._answer(read)

    def _settle_indices(self, step: Step) -> None:
        """torch's argument parser calls `__index__` too, but then passes the tensor on, traced."""
        if self._indices and (frames := _model_frames()):
            for read in self._indices:
                if read.site == _site(frames) and read.step.inputs[0] in step.inputs:
                    self.tape.reads.remove(read)
        self._indices.clear()


class ReadReplayer(TorchFunctionMode):
    """Answers for torch.export, whose tensors have no elements, what a trace has read from them."""

    def __init__(
        self, reads: Iterable[Read], guarded: Collection[Read], check: Callable[[], None]
    ) -> None:
        """For those that are `guarded`, the program forbids the other answer.

        `check` raises where no read may be answered.
        """
        super().__init__()
        self._guarded, self._check = guarded, check
        self._forbidden: list[tuple[Tensor, str]] = []
        self._reads: dict[tuple[Any, ...], deque[Read]] = defaultdict(deque)
        for read in reads:
            if read.step.name in ("__bool__", "item"):
                self._reads[_spot(*read.site)].append(read)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = _model_frames() if func in (Tensor.__bool__, Tensor.item) else None
        if not (reads := frames and self._reads.get(_spot(*_site(frames)))):
            return func(*args, **(kwargs or {}))
        self._check()
        if (read := reads.popleft()) in self._guarded:
            message = f"the branch at {read.line} must go as it did for the example"
            self._forbidden.append((args[0].bool() != read.answer, message))
        return read.answer

    def guard(self, module: Any, inputs: Any, outputs: Any) -> Any:
        """A hook for the model. torch.export would drop a condition that leads to no output."""
        first, *others = as_tuple(outputs)
        while self._forbidden:
            first = markers.forbid(first, *self._forbidden.pop())
        return (first, *others) if others else first


def _spot(stack: Stack, instruction: int) -> tuple[str, int, int]:
    """It stays the same when a function's loops are rewritten."""
    return stack[0][0].co_filename, stack[0][1], instruction


def _without_elements(result: Any, index: int, dim: int) -> Any:
    chosen = list(tensors_in(result))[index]
    return map_tensors(result, lambda t: t.narrow(dim, 0, 0) if t is chosen else t)


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _selects(name: str, func: Any, inputs: list[Value]) -> bool:
    if isinstance(func, ScriptCall):
        return bool(_SELECTION_IN_SCRIPT.search(func.graph()))
    if name == "__getitem__" and any(index.dtype == torch.bool for index in inputs[1:]):
        return True
    if type(func).__module__ == "torch._ops":  # It may be any package's operator.
        return True
    has_count = any(v.depends is Depends.VALUES and type(v.number) is int for v in inputs)
    return has_count or name in _SELECTIONS or (name == "where" and len(inputs) == 1)


def _both_branches(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    """A trace has no branches, but the two sides of a `torch.cond` have equal shapes."""
    chosen = pred.reshape(()) if isinstance(pred, Tensor) else torch.tensor(pred)
    others = (leaf for _, leaf in leaves(false_fn(*operands)))
    return map_tensors(true_fn(*operands), lambda t: torch.where(chosen, t, next(others)))


def _model_frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not FlatModel.outputs_by_path.__code__:
        if not _PLUMBING.search(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames


def _site(frames: list[FrameType]) -> tuple[Stack, int]:
    # The place of an instruction in the source stays when the interpreter specializes the code.
    position = list(frames[0].f_code.co_positions())[frames[0].f_lasti // 2]
    return tuple((frame.f_code, frame.f_lineno) for frame in frames), hash(position[2:])


def _integers_at_hand(frame: FrameType) -> frozenset[int]:
    code, variables = frame.f_code, frame.f_locals
    attributes = getattr(variables.get("self"), "__dict__", {})
    named = [space.get(name) for name in code.co_names for space in (attributes, frame.f_globals)]
    found: list[Any] = [*code.co_consts, *variables.values(), *named]
    found += [item for group in found if type(group) in (tuple, frozenset) for item in group]
    return frozenset(number for number in found if type(number) is int)
