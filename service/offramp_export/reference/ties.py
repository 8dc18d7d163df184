"""Equal elements under `topk` and its kin, which PyTorch and ONNX may put in different orders."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
from offramp_export.reference.compare import scale_of
from offramp_export.refusal import place

_NEAR = 32  # Units in the last place, within which rounding can swap two elements.


class StableTies(OperatorMode):
    """Breaks ties by the lower index, as ONNX prescribes. PyTorch promises no order."""

    def __init__(self) -> None:
        super().__init__()
        self.first = ""
        """The first operator that met a tie or a near tie, with its line."""

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if name not in ("topk", "kthvalue", "sort") or not args[0].dim():
            return result
        keys = args[0]
        if name == "sort":  # On a CPU it is always stable.
            if keys.is_floating_point() and not kwargs.get("stable"):
                self._note(name, result[0], kwargs.get("dim", args[1] if args[1:] else -1))
            return result
        k, dim = args[1], args[2] if args[2:] else -1
        largest = name == "topk" and all(args[3:4])
        ordered = keys.sort(dim=dim, descending=largest, stable=True)
        self._note(name, ordered.values.narrow(dim, 0, min(k + 1, keys.shape[dim])), dim)
        start, count = (0, k) if name == "topk" else (k - 1, 1)
        return tuple(
            part.narrow(dim, start, count).contiguous().view(result[0].shape) for part in ordered
        )

    def _note(self, name: str, ordered: Tensor, dim: int) -> None:
        near = 0.0
        if ordered.is_floating_point():
            near = _NEAR * torch.finfo(ordered.dtype).eps * scale_of(ordered)
        # Equal infinities differ by NaN.
        if not self.first and not (ordered.diff(dim=dim).abs() > near).all():
            self.first = f"{name}{place()}"
