"""Keeps sizes symbolic where Python insists on a number: in `range`, `len` and `int`.

While the model is exported, its functions run as `syntax` rewrites them. The body of a loop over a
dynamic axis then runs once, between two of the operators in `trace.markers`, and a format turns all
that lies between the two into a loop of its own.
"""

from __future__ import annotations

import builtins
import gc
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from offramp.snapshot.origin import origin
from offramp_export.trace.rewriting import syntax
from offramp_export.trace.rewriting.loops import CannotKeep, Loop, Watch
from offramp_export.trace.rewriting.sizes import symbolic
from offramp_export.trace.rewriting.variables import Variables

_NAMES = frozenset({"range", "nonzero", "len", "int"})


@dataclass
class Effects:
    """What the rewritten code has done otherwise than the model's own would."""

    kept_loops: bool = False
    kept_sizes: bool = False
    kept_values: bool = False
    """Whether any of those follow from a tensor's values."""
    skipped_detour: bool = False
    _loops: list[Loop] = field(default_factory=list)

    @property
    def any(self) -> bool:
        return self.kept_loops or self.kept_sizes or self.skipped_detour

    def check_outside_loops(self) -> None:
        if any(loop.is_open for loop in self._loops):
            raise CannotKeep("Python reads a tensor in it")

    def skip_detour(self) -> None:
        self.skipped_detour = True

    def loop(self, watch: Watch, *arguments: Any) -> Loop:
        self._loops.append(loop := Loop(watch, *arguments))
        self.kept_loops |= not loop.is_plain
        self.kept_values |= not loop.is_plain and any(map(_is_from_values, arguments[1:]))
        return loop

    def size(self, builtin: Any, argument: Any) -> Any:
        if (size := symbolic(builtin, argument)) is None:
            return builtin(argument)
        self.kept_sizes = True
        self.kept_values |= _is_from_values(size)
        return size


def _is_from_values(number: Any) -> bool:
    return isinstance(number, Tensor) or bool(free_unbacked_symbols(number))


@contextmanager
def rewriting(model: nn.Module, ran: Collection[CodeType]) -> Iterator[Effects]:
    """`ran` has the model's functions. A library's plumbing, in files without a layer, stays."""
    files = {code.co_filename for code in ran if code.co_name == "forward"}
    likely = [
        code
        for code in ran
        if not _NAMES.isdisjoint(code.co_names)
        if code.co_filename in files or origin(code.co_filename) == "user" or _casts_sizes(code)
    ]
    changes = {code: new for code in likely if (new := syntax.rewritten(code))}
    effects, running = Effects(), {*ran, *changes.values()}
    with ExitStack() as stack:
        names = {
            syntax.LOOP: partial(effects.loop, lambda own: Variables([model, *own], running)),
            syntax.SIZES: effects.size,
            syntax.DETOUR: effects.skip_detour,
        }
        stack.enter_context(mock.patch.dict(vars(builtins), names))
        for function in _functions(changes) if changes else ():
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = changes[function.__code__]
        yield effects


def _casts_sizes(code: CodeType) -> bool:
    """As a library's helper does that calls `int`, unless a tracer has made the size a tensor."""
    return {"int", "is_tracing"} <= {*code.co_names}


def _functions(codes: Collection[CodeType]) -> list[FunctionType]:
    """A decorator may keep a function anywhere, so only the collector is sure to know it."""
    holders = gc.get_referrers(*codes)
    found = [each for each in holders if type(each) is FunctionType and each.__code__ in codes]
    if len(found) < len(codes) and gc.get_freeze_count():  # As in a fork server's child.
        gc.unfreeze()
        return _functions(codes)
    return found
