"""What a traced call did: its torch functions, and each time that Python read a tensor.

Under `torch.jit.trace` a size is a tensor too. So whatever Python learns of the inputs, of their
values or of their sizes, passes through a few methods such as `__bool__`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.origin import origin
from offramp_export.internals.arguments import substituted


class Depends(IntEnum):
    """What about the inputs a tensor's elements depend on."""

    NOTHING = 0
    SIZES = 1
    VALUES = 2


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    depends: Depends = Depends.NOTHING
    last_write: Step | None = None
    latest: Value | None = None
    """The last result that lies in it."""


@dataclass(eq=False, repr=False)
class Value:
    """A tensor at one moment. Its elements are not kept, so a tape costs little memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    depends: Depends
    memory: Memory
    dynamic: bool = False
    """Whether its shape may depend on the inputs."""
    ragged: bool = False
    """Whether its shape, or a size that it holds, may depend on the inputs' values."""
    number: int | bool | None = None
    """The element of an integer or boolean scalar."""
    step: Step | None = None
    """What made it. An input or a weight has none."""
    index: int = 0
    """Its place among the step's results, or among the inputs."""
    constant: Tensor | None = None
    """The tensor itself, if it was there before the call."""

    @property
    def depends_now(self) -> Depends:
        """A view sees what was written to its base, even after the view was made."""
        return max(self.depends, self.memory.depends)


@dataclass(eq=False, repr=False)
class Step:
    """One call of a torch function, with a `Value` in place of each tensor."""

    number: int
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, dict[str, Any]]
    inputs: list[Value]
    sources: list[Value]
    """The inputs whose elements it reads. Of the others it takes only a shape or a dtype."""
    after: list[Step]
    """The last write to each source's memory."""
    selects: bool
    """Whether elements decide the shape of its result."""
    results: list[Value] = field(default_factory=list)

    @property
    def is_shaped_by_values(self) -> bool:
        """If elements decide the shape of its result, whether they are the inputs' values."""
        picks_from_first = self.name in ("__getitem__", "masked_select", "repeat_interleave")
        return any(value.depends_now is Depends.VALUES for value in self.inputs[picks_from_first:])

    def arguments_with(self, change: Callable[[Value], Any]) -> Any:
        """Its args and kwargs, with each tensor as `change` gives it."""
        return substituted(self.arguments, change, Value)


Count = tuple[int, int, int]
"""A size that values decide: the number of a step, the index of its result, and a dimension."""

Stack = tuple[tuple[CodeType, int], ...]
"""The model's frames with their lines, innermost first."""


@dataclass(eq=False)
class Read:
    """Python took a truth, a number or a count of pieces from a tensor, and the trace keeps it."""

    step: Step
    answer: Any
    depends: Depends
    stack: Stack
    instruction: int
    occurrence: int
    """How many reads came from the same stack and instruction before."""
    nearby: frozenset[int] = frozenset()
    """Integers that the reading function has at hand, and may compare a number with."""

    @property
    def site(self) -> tuple[Stack, int]:
        """Equal for the reads that one piece of code makes in a loop, or in each layer."""
        return self.stack, self.instruction

    @property
    def key(self) -> tuple[Stack, int, int]:
        """Identifies the read in another trace of the same model."""
        return self.stack, self.instruction, self.occurrence

    @property
    def line(self) -> str:
        """Where it was made, as `net.py:41`. A helper of torch's stands for its caller."""
        code, line = self._place
        return f"{PurePath(code.co_filename).name}:{line}"

    def is_at(self, line: str) -> bool:
        """Whether it was made at `FILE:LINE`, where FILE is any end of the file's path."""
        code, number = self._place
        return f"/{code.co_filename}:{number}".endswith(f"/{line}")

    @property
    def is_in_library(self) -> bool:
        return origin(self._place[0].co_filename) == "library"

    @property
    def is_on_masks(self) -> bool:
        """Whether no input of real numbers, and no weight, decides it."""
        steps = ancestry([self.step], lambda step: step.sources)
        roots = (value for step in steps for value in step.sources if value.step is None)
        return not any(
            value.dtype.is_floating_point and (value.constant is None or value.shape)
            for value in roots
        )

    @property
    def _place(self) -> tuple[CodeType, int]:
        own = (frame for frame in self.stack if origin(frame[0].co_filename) != "runtime")
        return next(own, self.stack[0])

    @property
    def may_be_on_values(self) -> bool:
        """Whether it reads values, or a size that comes after a known kind of selection."""
        return self.depends is Depends.VALUES or any(value.ragged for value in self.step.inputs)

    @property
    def is_truth(self) -> bool:
        """Whether it has only one other answer."""
        return type(self.answer) is bool


@dataclass
class Tape:
    """The record of one call."""

    steps: list[Step] = field(default_factory=list)
    reads: list[Read] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def computation(self) -> int:
        """A digest of how the outputs are computed. Steps that lead to none do not count."""
        digests: dict[Step, int] = {}

        def named(value: Value) -> tuple[int, int]:
            return digests[value.step] if value.step else id(value.constant), value.index

        writes = [value.memory.last_write for value in self.outputs if value.memory.last_write]
        for step in ancestry([*(value.step for value in self.outputs), *writes]):
            arguments = step.arguments_with(named)
            digests[step] = hash((step.name, repr(arguments), *map(digests.get, step.after)))
        return hash((*map(named, self.outputs), *map(digests.get, writes)))

    def outline(self) -> int:
        """A digest of which functions ran and of their results' shapes, whatever the numbers."""
        return hash(tuple((step.name, *(v.shape for v in step.results)) for step in self.steps))


def ancestry(
    steps: Iterable[Step | None], needs: Callable[[Step], Iterable[Value]] = lambda s: s.inputs
) -> list[Step]:
    """The steps and all that lead to them through the inputs that `needs` gives, in order."""
    found: set[Step] = set()
    pending = list(steps)
    while pending:
        if (step := pending.pop()) and step not in found:
            found.add(step)
            pending += [*(value.step for value in needs(step)), *step.after]
    return sorted(found, key=lambda step: step.number)
