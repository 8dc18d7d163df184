"""Estimates how far a trainer's lower precision moves a model's outputs.

A fixed tolerance would have to suit the deepest model under bfloat16, and then hide real faults in
all others. So the model is run with its products disturbed as that precision would round them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "mkldnn_rnn_layer")
_SUMMATION_BITS = 20
"""Another processor sums in another order, which costs float32 about three bits."""


class LowerPrecision(OperatorMode):
    def __init__(self, mantissa_bits: int, seed: int) -> None:
        super().__init__()
        self._step = 2.0 ** -min(mantissa_bits, _SUMMATION_BITS)
        self._generator = torch.Generator().manual_seed(seed)

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_product = name in _PRODUCTS or "scaled_dot_product" in name
        # An outer product makes a table of angles, which models keep in float32 on purpose.
        if not is_product or (name in ("mm", "bmm") and args[0].shape[-1] == 1):
            return operator(*args, **kwargs)
        result = operator(*map(self._rounded, args), **kwargs)
        return (
            tuple(map(self._rounded, result))
            if isinstance(result, tuple)
            else self._rounded(result)
        )

    def _rounded(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()) or value.is_sparse:
            return value
        error = torch.rand(value.shape, generator=self._generator).sub_(0.5).mul_(self._step)
        limits = torch.finfo(value.dtype)  # Masks hold the lowest number, which must stay finite.
        rounded = torch.empty_like(value).copy_(value * error.add_(1))
        return torch.where(value.isfinite(), rounded.clamp_(limits.min, limits.max), value)


@contextmanager
def noting_autocast(note: Callable[[], object]) -> Iterator[None]:
    """Call `note` if the model asks for autocast itself, which the worker does not follow."""
    construct: Any = torch.autocast.__init__

    def noted(
        block: Any, device_type: str, dtype: Any = None, enabled: bool = True, *a: Any, **k: Any
    ) -> None:
        if enabled and dtype is not torch.float32:
            note()
        construct(block, device_type, dtype, enabled, *a, **k)

    with mock.patch.object(torch.autocast, "__init__", noted):
        yield
