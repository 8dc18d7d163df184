"""Products and distances between sets of vectors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from offramp_export.formats.onnx.internals import allow_grouped_mm_in_any_dtype
from offramp_export.formats.onnx.translations.nodes import (
    INT64,
    Value,
    cast,
    like,
    op,
    size_of,
)
from offramp_export.formats.onnx.translations.registry import decomposes, translates

allow_grouped_mm_in_any_dtype()


@translates("aten::_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(
    rows: Value, matrices: Value, offs: Value = None, bias: Value = None, out_dtype: Any = None
) -> Value:
    """Each run of rows times its own matrix, as in a mixture of experts."""
    if offs is None or bias is not None or (rows.rank, matrices.rank) != (2, 3):
        return NotImplemented
    ends, start, products = cast(offs, INT64), [0], []
    for group in range(matrices.shape[0]):
        end = op.Gather(ends, [group])
        products.append(op.Slice(rows, start, end, [0]) @ op.Gather(matrices, group))
        start = end
    joined = op.Concat(*products, axis=0)
    # PyTorch leaves the rows after the last group undefined.
    return op.Pad(joined, [0, 0, size_of(rows, 0) - size_of(joined, 0), 0])


@translates("aten::_sparse_addmm")
def _sparse_addmm(
    bias: Value, sparse: Value, dense: Value, beta: float = 1, alpha: float = 1
) -> Value:
    """A plain product, which `sparse.split` then rewrites."""
    product = op.MatMul(sparse, dense) * like(alpha, dense)
    return product + bias * like(beta, dense) if beta else product


@translates("aten::_to_dense")
def _to_dense(sparse: Value, *options: Any, **named: Any) -> Value:
    return op.Identity(sparse)


@decomposes("aten::cdist", "aten::_cdist_forward")
def _cdist(a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    if p != 2:
        return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)  # type: ignore[no-any-return]
    # A product needs no tensor of all differences. In float32 it would cancel for near points.
    x, y = a.double(), b.double().mT
    squares = (x * x).sum(-1, keepdim=True) + (y * y).sum(-2, keepdim=True) - 2 * (x @ y)
    return squares.clamp(min=0).sqrt().to(a.dtype)


@decomposes("aten::_pdist_forward")
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return _cdist(x, x, p)[first, second]
