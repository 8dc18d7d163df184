"""Linear systems, by elimination in a loop over the columns. ONNX has no operator for them.

Where PyTorch raises for a singular matrix, the file gives infinities or NaN.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from offramp_export.formats.onnx.translations.nodes import (
    INT32,
    INT64,
    Value,
    along,
    cast,
    indices,
    like,
    loop,
    op,
    size_of,
)
from offramp_export.formats.onnx.translations.registry import decomposes, translates


def _line(matrix: Value, index: Value, axis: int) -> Value:
    """One row or column, as a matrix."""
    return op.Gather(matrix, op.Reshape(index, [1]), axis=axis)


def _swapped(rows: Value, first: Value, second: Value) -> Value:
    return op.Where(op.Equal(rows, first), second, op.Where(op.Equal(rows, second), first, rows))


def _first_failure(failed: Value) -> Value:
    """LAPACK's `info`: the first true position along the last axis, counted from 1, or 0."""
    flags = cast(failed, INT32)
    first = cast(op.ArgMax(flags, axis=-1, keepdims=0) + 1, INT32)
    return first * op.ReduceMax(flags, [-1], keepdims=0)


def _diagonal(matrix: Value, count: Value) -> Value:
    square = op.Slice(matrix, [0, 0], [count, count], [-2, -1])
    on_it = op.Equal(along(indices(count), 1), indices(count))
    return op.ReduceSum(op.Where(on_it, square, like(0, matrix)), [-1], keepdims=0)


@translates("aten::linalg_lu_factor_ex")
def _lu_factor(a: Value, pivot: bool = True, check_errors: bool = False) -> tuple[Value, ...]:
    height, width = size_of(a, -2), size_of(a, -1)
    rows, columns, count = along(indices(height), 1), indices(width), op.Min(height, width)
    zero, one = like(0, a), like(1, a)

    def eliminate(k: Value, lu: Value, pivots: Value) -> tuple[Value, Value]:
        best = op.ArgMax(op.Where(rows >= k, op.Abs(_line(lu, k, -1)), -one), axis=-2)
        lu = op.GatherElements(lu, op.Expand(_swapped(rows, k, best), op.Shape(lu)), axis=-2)
        row, column = _line(lu, k, -2), _line(lu, k, -1)
        head = _line(row, k, -1)
        factors = column / op.Where(op.Equal(head, zero), one, head)
        below = op.Where(columns > k, lu - factors * row, op.Where(columns < k, lu, factors))
        pivots = op.Where(op.Equal(indices(count), k), op.Squeeze(best, [-1]) + 1, pivots)
        return op.Where(rows > k, below, lu), pivots

    shape = op.Concat(op.Shape(a, end=-2), op.Reshape(count, [1]), axis=0)
    lu, pivots = loop(count, eliminate, a, cast(op.Expand(0, shape), INT64))
    return lu, cast(pivots, INT32), _first_failure(op.Equal(_diagonal(lu, count), zero))


@translates("aten::lu_unpack")
def _lu_unpack(lu: Value, pivots: Value, *flags: Any, **named_flags: Any) -> tuple[Value, ...]:
    if not all((*flags, *named_flags.values())):
        return NotImplemented  # type: ignore[no-any-return]
    rows, count = indices(size_of(lu, -2)), size_of(pivots, -1)

    def swap(k: Value, places: Value) -> list[Value]:
        return [_swapped(places, k, cast(_line(pivots, k, -1), INT64) - 1)]

    (places,) = loop(count, swap, cast(op.Expand(rows, op.Shape(lu, end=-1)), INT64))
    permutation = like(op.Equal(op.Unsqueeze(places, [-1]), rows), lu)
    identity = like(op.Equal(along(rows, 1), indices(count)), lu)
    lower = op.Trilu(op.Slice(lu, [0], [count], [-1]), -1, upper=0) + identity
    return permutation, lower, op.Trilu(op.Slice(lu, [0], [count], [-2]))


@translates("aten::linalg_cholesky_ex")
def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    count, flip = size_of(a, -1), [*range(a.rank - 2), a.rank - 1, a.rank - 2]
    columns = indices(count)

    def eliminate(k: Value, rest: Value) -> list[Value]:
        column = _line(rest, k, -1)
        column = column / op.Sqrt(_line(column, k, -2))
        later = rest - column * op.Transpose(column, perm=flip)
        return [op.Where(columns > k, later, op.Where(columns < k, rest, column))]

    (factor,) = loop(count, eliminate, like(op.Transpose(a, perm=flip), a) if upper else a)
    info = _first_failure(op.Not(_diagonal(factor, count) > like(0, a)))
    factor = op.Trilu(factor, upper=0)
    return op.Transpose(factor, perm=flip) if upper else factor, info


@translates("aten::linalg_solve_triangular")
def _solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    count = size_of(a, -1)
    axis, other = (-2, -1) if left else (-1, -2)
    positions, backwards = along(indices(count), int(left)), upper == left

    def substitute(step: Value, x: Value) -> list[Value]:
        k = count - 1 - step if backwards else step
        factors, solved = _line(a, k, other), _line(x, k, axis)
        solved = solved if unitriangular else solved / _line(factors, k, axis)
        pending = positions < k if backwards else positions > k
        x = op.Where(pending, x - factors * solved, x)
        return [op.Where(op.Equal(positions, k), solved, x)]

    batch = op.Concat(op.Shape(a, end=-2), cast([1, 1], INT64), axis=0)
    return loop(count, substitute, like(op.Expand(b, batch), b))[0]


@decomposes("aten::triangular_solve")
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposes("aten::linalg_lu")
def _lu(a: Tensor, pivot: bool = True) -> Any:
    return tuple(torch.lu_unpack(*torch.linalg.lu_factor_ex(a)[:2]))


@decomposes("aten::linalg_lu_solve")
def _lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Any:
    if not left:
        return _lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    solve, permutation = torch.linalg.solve_triangular, torch.lu_unpack(lu, pivots)[0]
    if adjoint:
        x = solve(lu.mT, solve(lu.mT, b, upper=False), upper=True, unitriangular=True)
        return _permuted(permutation, x)
    b = _permuted(permutation.mT, b)
    return solve(lu, solve(lu, b, upper=False, unitriangular=True), upper=True)


def _permuted(permutation: Tensor, x: Tensor) -> Tensor:
    """Their product, without spreading NaN to every row."""
    x, rows = torch.broadcast_tensors(x, permutation.argmax(-1, keepdim=True))
    return x.gather(-2, rows)


@decomposes("aten::_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = torch.linalg.lu_factor_ex(a)
    if b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1]):
        return _lu_solve(lu, pivots, b.unsqueeze(-1), left).squeeze(-1), lu, pivots, info
    return _lu_solve(lu, pivots, b, left), lu, pivots, info


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype).expand_as(a)


@decomposes("aten::linalg_inv_ex")
def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = torch.linalg.lu_factor_ex(a)
    return _lu_solve(lu, pivots, _identity(a)), info


@decomposes("aten::_linalg_slogdet")
def _slogdet(a: Tensor) -> tuple[Tensor, ...]:
    """The stock translation takes the logarithm of a determinant that may have overflowed."""
    lu, pivots, _ = torch.linalg.lu_factor_ex(a)
    diagonal = lu.diagonal(dim1=-2, dim2=-1)
    signs = torch.where(pivots == torch.arange(1, a.shape[-1] + 1), diagonal, -diagonal).sign()
    return signs.prod(-1), diagonal.abs().log().sum(-1), lu, pivots


@decomposes("aten::linalg_slogdet")
def _signed_logdet(a: Tensor) -> tuple[Tensor, ...]:
    return _slogdet(a)[:2]


@decomposes("aten::logdet")
def _logdet(a: Tensor) -> Tensor:
    sign, logarithm = _signed_logdet(a)
    return torch.where(sign < 0, torch.nan, logarithm)


@decomposes("aten::cholesky", "aten::linalg_cholesky")
def _cholesky_factor(a: Tensor, upper: bool = False) -> Any:
    return torch.linalg.cholesky_ex(a, upper=upper)[0]


@decomposes("aten::cholesky_solve")
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    solve, lower = torch.linalg.solve_triangular, factor.mT if upper else factor
    return solve(lower.mT, solve(lower, b, upper=False), upper=True)


@decomposes("aten::cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return _cholesky_solve(_identity(factor), factor, upper)


# These would end in a check that raises, which ONNX cannot hold.
decomposes("aten::linalg_inv")(lambda a: torch.linalg.inv_ex(a)[0])
decomposes("aten::linalg_solve")(lambda a, b, left=True: _solve(a, b, left)[0])
decomposes("aten::linalg_lu_factor")(lambda a, pivot=True: tuple(torch.linalg.lu_factor_ex(a))[:2])
