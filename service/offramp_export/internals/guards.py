"""The conditions on sizes that torch.export assumed, as functions of the declared axes."""

from __future__ import annotations

import operator
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from offramp.snapshot.origin import origin
from offramp_export.internals.symbolic import OfSizes, evaluator, gaps_of
from offramp_export.refusal import place

_SYMBOLIC = re.compile(r"/torch/(fx/experimental/|__init__\.py)|/offramp_export/internals/")


@dataclass(frozen=True)
class Search:
    """How closely an assumption can be searched for a size at which it fails."""

    scan: int = 2048
    """Every size is tried up to this distance."""
    factor: int = 2
    """Beyond it the distance grows by this factor."""


@dataclass(frozen=True)
class Assumption:
    """Something that was true of the sizes while the model was recorded, and that steered it."""

    axes: frozenset[str]
    holds: Callable[[Mapping[str, int]], bool]
    where: str
    incidental: bool = False
    """An operator excluded one size, to settle a broadcast or a stride. The model did not ask."""
    in_python: bool = False
    """Whether the model's own code made it, and not an operator."""
    gaps: tuple[OfSizes, ...] = ()
    """Where one of these reaches zero it may fail, if only at that one size."""
    search: Search = Search()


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
    lookups = {symbol: operator.itemgetter(axis_of[symbol]) for symbol in guard.free_symbols}
    evaluate = evaluator(guard, lookups)

    def holds(sizes: Mapping[str, int]) -> bool:
        try:
            return bool(evaluate(sizes))
        except ArithmeticError:
            return False

    asker = next((f for f in innermost_first if not _only_passes_on(f)), None)
    axes, gaps = frozenset(axis_of[symbol] for symbol in lookups), gaps_of(guard, lookups)
    if asker and origin(asker.filename) != "runtime":
        where = f" ({Path(asker.filename).name}:{asker.lineno})"
        return Assumption(axes, holds, where, in_python=True, gaps=gaps)
    # Where an operator's own check fails, PyTorch gives no answer that a file could contradict.
    is_check = any(frame.name == "_check_with" for frame in innermost_first)
    incidental = is_check or getattr(guard, "rel_op", "") == "!="
    return Assumption(axes, holds, place(reversed(innermost_first)), incidental)


def _only_passes_on(frame: traceback.FrameSummary) -> bool:
    """torch.export stands in for Python's `min` and `max`, whose comparison is the caller's."""
    return bool(_SYMBOLIC.search(frame.filename)) or frame.name == "_tensor_min_max"
