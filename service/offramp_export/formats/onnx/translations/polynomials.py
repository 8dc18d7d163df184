"""Orthogonal polynomials, each by its three-term recurrence. The degree is a tensor too."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from offramp_export.formats.onnx.translations.nodes import (
    INT64,
    Value,
    cast,
    like,
    loop,
    op,
)
from offramp_export.formats.onnx.translations.registry import translates

First = Callable[[Value, Value], Value]
"""The polynomial of degree 1, from x and the number 1."""
Next = Callable[[Value, Value, Value, Value, Value], Value]
"""That of degree k + 1, from x, the number 1, k, and those of the degrees k and k - 1."""


def _polynomial(first: First, following: Next, shifted: bool, x: Value, n: Value) -> Value:
    one, degree = like(1, x), cast(n, INT64)
    point = x + x - one if shifted else x
    shape = op.Shape(op.Expand(x, op.Shape(degree)))

    def step(iteration: Value, current: Value, previous: Value) -> tuple[Value, Value]:
        new = following(point, one, like(iteration + 1, x), current, previous)
        return op.Where(iteration + 1 < degree, new, current), current

    start = (like(op.Expand(value, shape), x) for value in (first(point, one), one))
    value, _ = loop(op.Max(op.ReduceMax(degree, keepdims=0), 1) - 1, step, *start)
    return op.Where(degree > 0, value, like(op.Equal(degree, 0), x))


def _chebyshev(x: Value, one: Value, k: Value, p: Value, q: Value) -> Value:
    return (x + x) * p - q


_FAMILIES: dict[str, tuple[First, Next]] = {
    "chebyshev_polynomial_t": (lambda x, one: x, _chebyshev),
    "chebyshev_polynomial_u": (lambda x, one: x + x, _chebyshev),
    "chebyshev_polynomial_v": (lambda x, one: x + x - one, _chebyshev),
    "chebyshev_polynomial_w": (lambda x, one: x + x + one, _chebyshev),
    "hermite_polynomial_h": (
        lambda x, one: x + x,
        lambda x, one, k, p, q: (x + x) * p - (k + k) * q,
    ),
    "hermite_polynomial_he": (lambda x, one: x, lambda x, one, k, p, q: x * p - k * q),
    "laguerre_polynomial_l": (
        lambda x, one: one - x,
        lambda x, one, k, p, q: ((k + k + (one - x)) * p - k * q) / (k + one),
    ),
    "legendre_polynomial_p": (
        lambda x, one: x,
        lambda x, one, k, p, q: ((k + k + one) * x * p - k * q) / (k + one),
    ),
}

for _name, _family in _FAMILIES.items():
    for _prefix in ("", "shifted_") if _name.startswith("chebyshev") else ("",):
        _operator = f"aten::special_{_prefix}{_name}"
        translates(_operator, f"{_operator}.n_scalar")(
            partial(_polynomial, *_family, bool(_prefix))
        )
