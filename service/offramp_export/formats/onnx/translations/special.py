"""Special functions, as used for the densities and quantiles of distributions.

They are computed in float64, which leaves room for the cancellation in their series.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from offramp_export.formats.onnx.translations.registry import decomposes

_SHIFT = 10  # From here on, the asymptotic series below have 11 digits.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30}
_DEGREE = 26


def _in_float64(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(function)
    def widened(*tensors: Tensor) -> Tensor:
        dtype = torch.result_type(tensors[0], tensors[-1])
        result = function(*(tensor.double() for tensor in tensors))
        return result.to(dtype if dtype.is_floating_point else torch.get_default_dtype())

    return widened


def _first_terms(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) + torch.arange(_SHIFT, dtype=x.dtype)


def _sin_pi(x: Tensor) -> Tensor:
    """Exact at integers, and right up to its sign."""
    return ((x - x.round()) * math.pi).sin()


@decomposes("aten::lgamma")
@_in_float64
def _lgamma(x: Tensor) -> Tensor:
    """Stirling's series, after the recurrence and, below a half, the reflection."""
    positive = torch.where(x < 0.5, 1 - x, x)
    z = positive + _SHIFT
    series = sum(b / (n * (n - 1)) * z ** (1 - n) for n, b in _BERNOULLI.items())
    value = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + series
    value = value - _first_terms(positive).log().sum(-1)
    return torch.where(x < 0.5, math.log(math.pi) - _sin_pi(x).abs().log() - value, value)


def _scaled_tail(x: Tensor) -> Tensor:
    """`exp(x * x) * erfc(x)` from 2 on, by Laplace's continued fraction, in float64."""
    far = fraction = x.double().clamp(min=2)
    for n in range(_DEGREE, 0, -1):
        fraction = far + (n / 2) / fraction
    return (fraction * math.sqrt(math.pi)).reciprocal()


@decomposes("aten::erfc", "aten::special_erfc")
def _erfc(x: Tensor) -> Tensor:
    """`1 - erf(x)` has no digit left at 4."""
    near = 1 - x.erf()
    return torch.where(x > 2, (_scaled_tail(x) / x.double().square().exp()).to(near.dtype), near)


@decomposes("aten::special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    near = (1 - x.erf()) * x.square().exp()
    return torch.where(x > 2, _scaled_tail(x).to(near.dtype), near)


@decomposes("aten::digamma")
@_in_float64
def _digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    value = z.log() - 0.5 / z - sum(b / n * z**-n for n, b in _BERNOULLI.items())
    value = value - _first_terms(positive).reciprocal().sum(-1)
    cosine = ((x - x.round() + 0.5) * math.pi).sin()
    value = torch.where(x < 0, value - math.pi * cosine / _sin_pi(x), value)
    return torch.where(x == 0, -1 / x, value)  # The pole has the sign of the zero.


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    """The Euler-Maclaurin formula."""
    z = q + _SHIFT
    tail, factor = z / (s - 1) + 0.5, s / z
    for n, b in _BERNOULLI.items():
        tail = tail + factor * (b / math.factorial(n))
        factor = factor * (s + n - 1) * (s + n) / (z * z)
    return (_first_terms(q) ** -s.unsqueeze(-1)).sum(-1) + tail * z**-s


@decomposes("aten::special_zeta")
@_in_float64
def _zeta(s: Tensor, q: Tensor) -> Tensor:
    s, q = torch.broadcast_tensors(s, q)
    part = q - q.floor()
    starts = torch.stack([torch.where(q > 0, q, part), 1 - part, 1 - q])
    above, near, far = _zeta_of_positive(s, starts)
    value = torch.where(q > 0, above, above + (-1.0) ** s * (near - far))
    value = torch.where((q <= 0) & (part == 0), math.inf, value)
    return torch.where(s < 1, math.nan, torch.where(s == 1, math.inf, value))


@decomposes("aten::polygamma")
def _polygamma(n: int, x: Tensor) -> Tensor:
    if n == 0:
        return _digamma(x)
    if n == 1:  # PyTorch reflects with an angle in the input's dtype, and so has no exact poles.
        series = _zeta(torch.full_like(x, 2), torch.where(x < 0.5, 1 - x, x))
        sine = (x * math.pi).double().sin().to(series.dtype)
        return torch.where(x < 0.5, math.pi**2 / (sine * sine) - series, series)
    return _zeta(torch.full_like(x, n + 1), x) * float((-1) ** (n + 1) * math.factorial(n))


def _fit(
    function: Callable[[Tensor], Tensor], middle: float, end: float = math.inf
) -> Callable[[Tensor], Tensor]:
    """A polynomial close to PyTorch's `function` from 0 to `end`, which must level off there.

    The range is mapped to [-1, 1] such that `middle` lands near the centre.
    """
    stretch = 2 + 2 * middle / end

    def sampled(points: Any) -> Any:
        u = torch.tensor(points) + 1
        return function(middle * u / (stretch - u)).numpy()

    coefficients = chebyshev.cheb2poly(chebyshev.chebinterpolate(sampled, _DEGREE)).tolist()

    def evaluate(x: Tensor) -> Tensor:
        u, value = stretch - 1 - stretch * middle / (x + middle), torch.zeros_like(x)
        for coefficient in reversed(coefficients):
            value = u * value + coefficient
        return value

    return evaluate


def _normal_quantile_ratio(w: Tensor) -> Tensor:
    """With w = sqrt(-log(1 - x * x)), erfinv(x) is close to x * (1 + w) at both ends."""
    x = (-torch.expm1(-w * w)).sqrt()
    tail = torch.exp(-w * w) / (2 + 2 * x)
    return -torch.special.ndtri(tail) / (math.sqrt(2) * x * (1 + w))  # type: ignore[no-any-return]


_QUANTILE_RATIO = _fit(_normal_quantile_ratio, 2, 26)


def _inverse_erf(x: Tensor, one_minus_square: Tensor) -> Tensor:
    w = one_minus_square.log().neg().abs().sqrt()
    return x * (1 + w) * _QUANTILE_RATIO(w)


@decomposes("aten::erfinv")
@_in_float64
def _erfinv(x: Tensor) -> Tensor:
    near_zero = math.sqrt(math.pi) / 2 * (x + math.pi / 12 * x**3)
    return torch.where(x.abs() < 1e-2, near_zero, _inverse_erf(x, (1 - x) * (1 + x)))


@decomposes("aten::special_ndtri")
@_in_float64
def _ndtri(p: Tensor) -> Tensor:
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 4 * p * (1 - p))


_I0 = _fit(lambda x: torch.special.i0e(x) * (1 + x).sqrt(), 4)
_I1 = _fit(lambda x: torch.special.i1e(x) * (1 + x) ** 1.5 / x, 4)


def _bessel(order: int, scaled: bool, x: Tensor) -> Tensor:
    size = x.abs()
    value = (_I1(size) * x / (1 + size) if order else _I0(size)) / (1 + size).sqrt()
    return value if scaled else value * size.exp()


for _names, _order, _scaled in (
    (("aten::i0", "aten::special_modified_bessel_i0"), 0, False),
    (("aten::special_i1", "aten::special_modified_bessel_i1"), 1, False),
    (("aten::special_i0e",), 0, True),
    (("aten::special_i1e",), 1, True),
):
    decomposes(*_names)(_in_float64(partial(_bessel, _order, _scaled)))
