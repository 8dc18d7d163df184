"""Complex numbers, as arithmetic on their real and imaginary parts.

The exporter holds a complex tensor as a real one with a last axis of 2. It translates only a few
operators on such a tensor, and none that mixes it with real ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offramp_export.formats.onnx.translations.registry import ON_COMPLEX
from offramp_export.internals.arguments import substituted

Pair = tuple[Any, Any]


def _parts(z: Any) -> Pair:
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    return tuple(torch.view_as_real(z).unbind(-1)) if z.is_complex() else (z, torch.zeros_like(z))  # type: ignore[return-value]


def _joined(real: Any, imaginary: Any) -> Any:
    if not isinstance(real, Tensor):
        return list(map(_joined, real, imaginary))
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _part_by_part(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """For an operator that is linear in all of its floating-point arguments together."""

    def part(index: int, value: Any) -> Any:
        is_index = isinstance(value, Tensor) and not (
            value.is_floating_point() or value.is_complex()
        )
        return value if is_index else _parts(value)[index]

    if "dtype" in kwargs:
        kwargs["dtype"] = kwargs["dtype"] and kwargs["dtype"].to_real()
    halves = (substituted(args, partial(part, index), Tensor) for index in (0, 1))
    return _joined(*(operator(*each, **kwargs) for each in halves))


def _sum(operator: Any, a: Any, b: Any, alpha: Any = 1) -> Any:
    return _joined(
        *(operator(*pair, alpha=alpha) for pair in zip(_parts(a), _parts(b), strict=True))
    )


def _product(times: Any, a: Any, b: Any) -> Any:
    """Of a real factor, the imaginary part is left out: 0 times infinity would be NaN."""
    (p, q), (r, s) = _parts(a), _parts(b)
    if not _is_complex(a):
        return _joined(times(p, r), times(p, s))
    if not _is_complex(b):
        return _joined(times(p, r), times(q, r))
    return _joined(times(p, r) - times(q, s), times(p, s) + times(q, r))


def _einsum(equation: str, operands: list[Tensor], **_: Any) -> Any:
    if len(operands) == 1:
        return _part_by_part(torch.einsum, equation, operands)
    return _product(partial(torch.einsum, equation), *operands)


def _is_complex(z: Any) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def _reciprocal(z: Tensor) -> Any:
    (x, y), size = _parts(z), _size(z)
    return _joined(x / size / size, -y / size / size)


def _quotient(a: Any, b: Any) -> Any:
    if not _is_complex(b):
        return _joined(*(part / b for part in _parts(a)))
    return _product(torch.mul, a, _reciprocal(b) if isinstance(b, Tensor) else 1 / b)


def _size(z: Tensor) -> Tensor:
    return torch.hypot(*_parts(z))


def _angle(z: Tensor) -> Tensor:
    return torch.atan2(*_parts(z)[::-1])


def _polar(size: Tensor, angle: Tensor) -> Any:
    return _joined(size * angle.cos(), size * angle.sin())


def _power(z: Tensor, exponent: float) -> Any:
    return _polar(_size(z) ** exponent, _angle(z) * exponent)


def _converted(x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
    dtype = dtype or x.dtype
    real, imaginary = (part.to(dtype.to_real()) for part in _parts(x))
    return _joined(real, imaginary) if dtype.is_complex else real


def _padded(x: Tensor, pad: Any, value: Any = 0) -> Any:
    pairs = zip(_parts(x), _parts(value), strict=True)
    return _joined(*(torch.constant_pad_nd(part, pad, fill) for part, fill in pairs))


def _filled(operator: Any, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """A factory, whose value is its last argument if it takes one."""
    dtype = (dtype or getattr(args[0], "dtype", torch.complex64)).to_real()
    first = _parts(args[0])[0] if isinstance(args[0], Tensor) else args[0]
    args = (first, *args[1:])
    *sizes, value = args if "full" in str(operator) else (*args, int("ones" in str(operator)))
    made = operator(*sizes, *[0] * (len(args) - len(sizes)), dtype=dtype, **kwargs)
    return _joined(*(torch.full_like(made, part) for part in _parts(value)))


def _register(names: str, function: Callable[..., Any]) -> None:
    ON_COMPLEX.update(dict.fromkeys((f"aten::{name}" for name in names.split()), function))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *args, **kwargs: function(*args, **kwargs)


_register(
    """
    alias cat clone copy cumsum diagonal expand flip gather index.Tensor index_put index_select mean
    mean.dim neg permute reflection_pad1d reflection_pad2d repeat replication_pad1d reshape roll
    select.int select_scatter slice.Tensor slice_scatter split.Tensor split_with_sizes squeeze.dim
    squeeze.dims stack sum sum.dim_IntList t transpose.int unbind.int unfold unsqueeze view
    _unsafe_view where.self
    """,
    _part_by_part,
)
_register("add.Tensor add.Scalar", lambda _, *a, **k: _sum(torch.add, *a, **k))
_register("sub.Tensor sub.Scalar", lambda _, *a, **k: _sum(torch.sub, *a, **k))
_register("mm bmm matmul", _product)
_register("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full", _filled)
_register("empty.memory_format empty_like new_empty", _filled)
_OTHERS: dict[str, Callable[..., Any]] = {
    "mul.Tensor mul.Scalar": partial(_product, torch.mul),
    "einsum": _einsum,
    "div.Tensor div.Scalar": _quotient,
    "reciprocal": _reciprocal,
    "abs": _size,
    "angle": _angle,
    "polar": _polar,
    "complex": _joined,
    "real": lambda z: _parts(z)[0],
    "imag": lambda z: _parts(z)[1],
    "_conj conj_physical _conj_physical": lambda z: _joined(_parts(z)[0], -_parts(z)[1]),
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "log": lambda z: _joined(_size(z).log(), _angle(z)),
    "pow.Tensor_Scalar": _power,
    "sqrt": partial(_power, exponent=0.5),
    "sgn": lambda z: _quotient(z, _size(z).masked_fill(_size(z) == 0, 1)),
    "constant_pad_nd": _padded,
    "_to_copy": _converted,
}
for _names, _function in _OTHERS.items():
    _register(_names, _plain(_function))
