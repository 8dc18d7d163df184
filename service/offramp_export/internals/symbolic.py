"""Sizes as expressions, with the rules for shapes that torch.export uses."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from sympy.core.function import Application  # type: ignore[import-untyped]
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._guards import SLoc
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, ValueRangesSLoc
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges

from offramp_export.internals import symbolic_sizes
from offramp_export.internals.arguments import substituted

OfSizes = Callable[[Mapping[str, int]], Any]
"""A function of the axes' sizes."""


def evaluator(expression: Any, lookups: Mapping[Any, OfSizes]) -> OfSizes:
    """Compile an expression. `lookups` gives the value of each of its symbols."""
    if not isinstance(expression, sympy.Basic):
        return lambda sizes: expression
    code = compile(PythonPrinter().doprint(expression), "<size>", "eval")
    named, functions = [(str(s), lookup) for s, lookup in lookups.items()], dict(SYMPY_INTERP)
    return lambda sizes: eval(code, functions, {name: lookup(sizes) for name, lookup in named})


def floor_divided(size: Any, divisor: int) -> Any:
    """`size // divisor`, for a number or an expression."""
    return size // divisor if isinstance(size, int) else FloorDiv(size, sympy.Integer(divisor))


def is_polynomial(size: Any) -> bool:
    """Whether a size has no rounding and no minimum in it, on which sympy spends much time."""
    return not (isinstance(size, sympy.Expr) and size.atoms(Application))


def terms_of(size: int | torch.SymInt) -> int:
    """How many symbols, numbers and operations it takes to write a size."""
    return _terms(size.node.expr) if isinstance(size, torch.SymInt) else 1


@cache
def _terms(expression: Any) -> int:
    return 1 + sum(map(_terms, getattr(expression, "args", ())))


def gaps_of(condition: Any, lookups: Mapping[Any, OfSizes]) -> tuple[OfSizes, ...]:
    """For each comparison in a condition, a side minus the other. For `n % m`, `n` minus `m`."""
    if not isinstance(condition, sympy.Basic):
        return ()
    pairs = [part.args for part in condition.atoms(sympy.Rel, sympy.Function) if _has_gap(part)]
    return tuple(evaluator(operator.sub(*pair), lookups) for pair in sorted(pairs, key=str))


def _has_gap(part: Any) -> bool:
    is_remainder = type(part).__name__.endswith("Mod")
    return (part.is_Relational or is_remainder) and all(
        isinstance(side, sympy.Expr) for side in part.args
    )


@dataclass(frozen=True)
class SymbolicTensor:
    """A tensor of which only the shape is known, or for a scalar the number that it holds."""

    shape: tuple[Any, ...]
    dtype: torch.dtype
    number: Any


class SymbolicSizes:
    """Makes symbols, and computes with expressions of them. A constant is a plain number."""

    def __init__(self) -> None:
        self._seen: dict[Any, int] = {}
        self._shapes: dict[tuple[Any, str], list[tuple[Any, ...]] | None] = {}
        self._environment = ShapeEnv()

    def symbol(self, seen: int, lowest: int | None) -> Any:
        """A new integer of at least 0, at least 1, or any sign. `seen` settles operators' cases."""
        signs = {None: {}, 0: {"nonnegative": True}, 1: {"positive": True}}[lowest]
        symbol = sympy.Symbol(f"s{len(self._seen)}", integer=True, **signs)
        self._seen[symbol] = seen
        return symbol

    def _declare(self, symbol: Any) -> None:
        lowest = 1 if symbol.is_positive else 0 if symbol.is_nonnegative else -int_oo
        environment, nowhere = self._environment, SLoc(None, None)
        environment.add_backed_var_to_val(symbol, self._seen[symbol])
        environment.var_to_range[symbol] = ValueRanges(lowest, int_oo)
        environment.var_to_range_sloc[symbol] = ValueRangesSLoc(nowhere, nowhere)
        environment.var_to_sources[symbol] = [ConstantSource(symbol.name)]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """The expression that Python's arithmetic or comparison gives."""
        return _expression(function(*map(self._number, operands)))

    def _number(self, expression: Any) -> Any:
        if not isinstance(expression, sympy.Basic):
            return expression
        for symbol in expression.free_symbols - self._environment.var_to_range.keys():
            self._declare(symbol)
        seen = expression.xreplace(
            {s: sympy.Integer(self._seen[s]) for s in expression.free_symbols}
        )
        if isinstance(expression, sympy.Expr):
            return torch.SymInt(SymNode(expression, self._environment, int, int(seen)))
        return torch.SymBool(SymNode(expression, self._environment, bool, bool(seen)))

    def shapes(self, function: Callable[..., Any], arguments: Any) -> list[tuple[Any, ...]] | None:
        """The shapes of a torch function's results, with None for a size that values decide.

        Args:
            function: What a `TorchFunctionMode` was given.
            arguments: Its args and kwargs, with a `SymbolicTensor` for each tensor.

        Returns:
            None if torch has no rule for the function that holds at other sizes.
        """
        key = function, repr(arguments)
        if key not in self._shapes:
            self._shapes[key] = self._infer(function, arguments, counts=True) or self._infer(
                function, arguments, counts=False
            )
        return self._shapes[key]

    def _infer(self, function: Any, arguments: Any, *, counts: bool) -> Any:
        """With `counts`, an integer scalar is passed as a number, as a size has to be."""
        environment, shapes = self._environment, None
        is_method = getattr(function, "__qualname__", "").startswith(("Tensor", "_Tensor"))
        receiver = arguments[0][0] if is_method else None

        def fake(tensor: SymbolicTensor) -> Any:
            is_count = tensor.number is not None and tensor.dtype != torch.bool
            if counts and is_count and tensor is not receiver:
                return self._number(tensor.number)
            return torch.empty(list(map(self._number, tensor.shape)), dtype=tensor.dtype)

        with (
            suppress(Exception),
            symbolic_sizes(),
            FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True),
            enable_python_dispatcher(),
            environment.ignore_fresh_unbacked_symbols(),
        ):
            args, kwargs = substituted(arguments, fake, SymbolicTensor)
            results = tree_leaves(function(*args, **kwargs))
            shapes = [tuple(map(self._known, t.shape)) for t in results if torch.is_tensor(t)]
        if environment.guards or environment.replacements or environment.deferred_runtime_asserts:
            # What one operator assumed must not simplify the next expression.
            self._environment = ShapeEnv()
        fixed = [s for s, by in environment.replacements.items() if by.is_number]
        return None if self._seen.keys() & fixed else shapes

    def _known(self, size: Any) -> Any:
        expression = _expression(size)
        return (
            expression if self._seen.keys() >= getattr(expression, "free_symbols", set()) else None
        )


def _expression(number: Any) -> Any:
    if not isinstance(number, torch.SymInt | torch.SymBool):
        return number
    expression = number.node.expr
    if expression.free_symbols:
        return expression
    return int(expression) if isinstance(number, torch.SymInt) else bool(expression)
