"""What Python would read at other sizes, worked out from a tape without running the model."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from offramp_export.internals import ScriptCall
from offramp_export.internals.arguments import substituted
from offramp_export.internals.symbolic import (
    OfSizes,
    SymbolicSizes,
    SymbolicTensor,
    evaluator,
    gaps_of,
    is_polynomial,
)
from offramp_export.model.signature import Signature, Sizes
from offramp_export.reference.observe import tensors_in
from offramp_export.trace.recorder import PIECES, SIZES
from offramp_export.trace.replay import MOST_ELEMENTS, OutOfReach, replay
from offramp_export.trace.shapes import common_shape
from offramp_export.trace.tape import Count, Depends, Read, Step, Value, ancestry

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le", "eq", "ne")},
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "rsub": lambda a, b: b - a,
    "rfloordiv": lambda a, b: b // a,
    "rmod": lambda a, b: b % a,
    **dict.fromkeys(("bool", "int", "index", "item", "long", "detach", "clone"), lambda a: a),
}


@dataclass(frozen=True)
class Formula:
    """A read's answer as a function of the axes."""

    axes: frozenset[str]
    at: Callable[[Any], Any]
    """Raises ArithmeticError where there is no answer."""
    text: str | None = None
    """The expression, if it is plain arithmetic, which is quick to evaluate."""
    gaps: tuple[OfSizes, ...] = ()
    """For a comparison in plain arithmetic, what is zero where it may turn."""
    counts: frozenset[Count | None] = frozenset()
    """The sizes in it that values decide, which `at` looks up like axes. None is any other number
    that values decide, and cannot be looked up."""

    @property
    def on_values(self) -> bool:
        """Whether the axes alone do not settle it."""
        return bool(self.counts)


_ON_VALUES = Formula(frozenset(), operator.itemgetter(None), counts=frozenset({None}))


class Formulas:
    """Gives each size on a tape an expression, through torch's own rules for shapes.

    Besides the axes, a symbol may stand for another expression, for a size that values decide, or
    for a number that no rule gives. That is evaluated by running the steps which lead to it.
    """

    def __init__(self, signature: Signature, sizes: Sizes) -> None:
        self._signature = signature
        self._traced = sizes
        self._symbolic = SymbolicSizes()
        self._axes = {axis: self._symbolic.symbol(size, 1) for axis, size in sizes.items()}
        self._meanings = {
            symbol: Formula(frozenset({axis}), operator.itemgetter(axis), axis)
            for axis, symbol in self._axes.items()
        }
        self._names: dict[Any, Any] = {}
        self._shapes: dict[Value, tuple[Any, ...]] = {}
        self._numbers: dict[Value, Any] = {}
        self._done: set[Step] = set()

    def of(self, read: Read) -> Formula:
        """The formula of a read that depends on no input's values but through a size.

        One that cannot be made, or does not give the traced answer, counts as a read of values.
        """
        try:
            formula = self._derive(read)
            is_right = formula.on_values or repr(formula.at(self._traced)) == repr(read.answer)
        except OutOfReach:  # Only probes can judge it, as with a detector's resized image.
            return formula
        except Exception:
            return _ON_VALUES
        return formula if is_right else _ON_VALUES

    def _derive(self, read: Read) -> Formula:
        step = read.step
        for earlier in ancestry([step], lambda s: [] if s in self._done else s.inputs):
            if earlier not in self._done:
                self._work_out(earlier)
                self._done.add(earlier)
        if step.name in PIECES:
            return self._formula(self._pieces(step, read.answer))
        expression = self._arithmetic(step)
        if expression is None:
            return self._by_running(step, lambda answer: answer)
        return self._formula(expression)

    def _formula(self, expression: Any) -> Formula:
        parts = {s: self._meanings[s] for s in getattr(expression, "free_symbols", ())}
        axes = frozenset(axis for part in parts.values() for axis in part.axes)
        lookups = {symbol: part.at for symbol, part in parts.items()}
        at = evaluator(expression, lookups)
        if all(part.text for part in parts.values()):
            return Formula(axes, at, str(expression), gaps_of(expression, lookups))
        return Formula(
            axes, at, counts=frozenset(c for part in parts.values() for c in part.counts)
        )

    def _shape(self, value: Value) -> tuple[Any, ...]:
        if value.step is None and value.dynamic:
            declared = self._signature.inputs[value.index].shape
            return tuple(self._axes[size] if isinstance(size, str) else size for size in declared)
        return self._shapes.get(value, value.shape)

    def _work_out(self, step: Step) -> None:
        if not any(value.dynamic for value in step.results):
            return
        if step.name in SIZES:
            self._numbers.update(zip(step.results, self._sizes(step), strict=True))
        elif any(value.shape for value in step.results):
            for value, shape in zip(step.results, self._result_shapes(step), strict=True):
                self._shapes[value] = tuple(map(self._named, shape, value.shape))
        elif (number := self._arithmetic(step)) is not None:
            self._numbers[step.results[0]] = number

    def _named(self, size: Any, seen: int) -> Any:
        """A symbol in place of a rounded size, or a deep network would nest them without end."""
        if is_polynomial(size):
            return size
        if size not in self._names:
            self._names[size] = self._symbol(seen, 0, self._formula(size))
        return self._names[size]

    def _sizes(self, step: Step) -> list[Any]:
        (_, *args), kwargs = step.arguments_with(lambda value: value.number)
        shape = self._shape(step.inputs[0])
        if step.name in ("numel", "nelement"):
            return [math.prod(shape)]
        dims = [0] if step.name == "__len__" else [*args, *kwargs.values()]
        return [shape[dim] for dim in dims if dim is not None] or list(shape)

    def _pieces(self, step: Step, count: int) -> Any:
        (_, *args), kwargs = step.arguments_with(self._number)
        if step.name == "unbind":
            return self._shape(step.inputs[0])[args[0] if args else kwargs.get("dim", 0)]
        given: list[Any] = [*args, *(value for name, value in kwargs.items() if name != "dim")]
        amount, rest = given[0], given[1:]
        if isinstance(amount, list | tuple) or amount is None:
            return count
        size = self._shape(step.inputs[0])[rest[0] if rest else kwargs.get("dim", 0)]
        divide = partial(self._symbolic.apply, lambda a, b: (a + b - 1) // b)
        return divide(size, divide(size, amount) if step.name == "chunk" else amount)

    def _number(self, value: Value) -> Any:
        """The expression of an integer or boolean scalar. None for any other tensor."""
        if value.number is None or not value.depends:
            return value.number
        if value not in self._numbers and type(value.number) is int:
            formula = _ON_VALUES
            if value.step and value.depends is Depends.SIZES:
                formula = self._by_running(value.step, partial(_element, value.index))
            self._numbers[value] = self._symbol(value.number, None, formula)
        return self._numbers.get(value)

    def _arithmetic(self, step: Step) -> Any:
        args, kwargs = step.arguments
        name = step.name.strip("_")
        if name == "div" and kwargs.get("rounding_mode") == "floor":
            name, kwargs = "floordiv", {}
        written_elsewhere = set(step.after) - {value.step for value in step.inputs}
        if name not in _ARITHMETIC or kwargs or written_elsewhere:
            return None
        if any(value.depends is Depends.VALUES for value in step.inputs):
            return None
        operands = substituted(args, self._number, Value)
        if any(operand is None or isinstance(operand, float) for operand in operands):
            return None
        if name == "bool" and type(step.inputs[0].number) is int:
            name, operands = "ne", (*operands, 0)
        try:
            return self._symbolic.apply(_ARITHMETIC[name], *operands)
        except Exception:  # Such as arithmetic on a truth.
            return None

    def _result_shapes(self, step: Step) -> list[tuple[Any, ...]]:
        if shape := common_shape(step, self._shape):
            return [shape]

        def described(value: Value) -> SymbolicTensor:
            return SymbolicTensor(self._shape(value), value.dtype, self._number(value))

        inferred, selects = None, True
        if not isinstance(step.function, ScriptCall):
            inferred = self._symbolic.shapes(step.function, step.arguments_with(described))
        if inferred is None or list(map(len, inferred)) != [len(v.shape) for v in step.results]:
            inferred, selects = [(None,) * len(v.shape) for v in step.results], step.selects

        def without_rule(value: Value, dim: int) -> Any:
            count = step.number, value.index, dim
            formula = Formula(frozenset(), operator.itemgetter(count), counts=frozenset({count}))
            if not (selects and step.is_shaped_by_values):
                formula = self._by_running(step, partial(_size, value.index, dim))
            return self._symbol(value.shape[dim], 0, formula)

        return [
            tuple(without_rule(value, dim) if n is None else n for dim, n in enumerate(shape))
            for value, shape in zip(step.results, inferred, strict=True)
        ]

    def _symbol(self, seen: int, lowest: int | None, meaning: Formula) -> Any:
        if not (meaning.axes or meaning.on_values):
            return seen
        symbol = self._symbolic.symbol(seen, lowest)
        self._meanings[symbol] = meaning if meaning.on_values else _remembering(meaning)
        return symbol

    def _by_running(self, last: Step, pick: Callable[[Any], Any]) -> Formula:
        """Run the steps that depend on sizes alone, with zeros for the tensors that do not."""

        def computed(step: Step) -> list[Value]:
            return [v for v in step.sources if v.depends < Depends.VALUES]

        steps = [
            step
            for step in ancestry([last], computed)
            if step is last or all(value.depends < Depends.VALUES for value in step.results)
        ]
        made = {value for step in steps for value in step.results}
        blanks = {
            value: [self._formula(size) for size in self._shape(value)]
            for step in steps
            for value in step.inputs
            if value not in made and value.constant is None
        }
        largest = [self._formula(math.prod(self._shapes[v])) for v in made if v in self._shapes]
        sizes_used = [size for shape in blanks.values() for size in shape]
        axes = frozenset(axis for size in sizes_used for axis in size.axes)

        def at(sizes: Sizes) -> Any:
            if any(size.text and size.at(sizes) > MOST_ELEMENTS for size in largest):
                raise OutOfReach
            shapes = {v: [size.at(sizes) for size in shape] for v, shape in blanks.items()}
            return pick(replay(steps, shapes))

        return _ON_VALUES if any(size.on_values for size in sizes_used) else Formula(axes, at)


def _remembering(formula: Formula) -> Formula:
    pick, answers = operator.itemgetter(*formula.axes), {}

    def at(sizes: Sizes) -> Any:
        if (key := pick(sizes)) not in answers:
            answers[key] = formula.at(sizes)
        return answers[key]

    return replace(formula, at=at)


def _element(index: int, results: Any) -> int:
    return int(list(tensors_in(results))[index])


def _size(index: int, dim: int, results: Any) -> int:
    return list(tensors_in(results))[index].shape[dim]
