"""Activations beyond float16's range.

Running the float16 file cannot show them: on a CPU, onnxruntime computes most operators in float32.
"""

from __future__ import annotations

from typing import Any

import torch

from offramp_export.internals import OperatorMode
from offramp_export.reference.observe import tensors_in
from offramp_export.refusal import Refusal, place

_PRODUCTS = frozenset({"mm", "addmm", "bmm", "convolution"})
_LARGEST = torch.finfo(torch.float16).max


class Overflow(OperatorMode):
    """Raises a refusal from the first operator of an eager call that float16 could not hold."""

    def __init__(self, *, products_only: bool) -> None:
        super().__init__()
        self._products_only = products_only

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        is_product = name in _PRODUCTS
        if is_product or not (self._products_only or "empty" in name):
            for tensor in tensors_in((*args, result) if is_product else result):
                if tensor.is_floating_point() and tensor.numel():
                    # Elsewhere a large negative number is a mask, and works as well when clamped.
                    peak = float((tensor.abs() if is_product else tensor).nan_to_num(0, 0).max())
                    if peak > _LARGEST:
                        raise Refusal(
                            "precision_lost",
                            f"On the example, {name}{place()} reaches {peak:.3g}, and float16 ends "
                            f"at {_LARGEST:.0f}. The model needs more range: use 'onnx'.",
                        )
        return result
