"""Equal and nearly equal elements under `topk` and its kin, which have no one right order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import Tolerance, scale_of
from offramp_export.refusal import place

_NEAR = 32  # Units in the last place, within which rounding can swap two elements.


@runtime_checkable
class Ranker(Protocol):
    """A runner that does not rank with PyTorch's operators."""

    def picks(self, inputs: Tensors) -> Sequence[Tensor]:
        """The indices that each of its own `topk` gives for these inputs."""


class StableTies(OperatorMode):
    """Breaks ties by the lower index, as ONNX prescribes. PyTorch promises no order."""

    def __init__(self) -> None:
        super().__init__()
        self.first = ""
        """The first operator that met a tie or a near tie, with its line."""
        self.ranks = False
        """Whether the model has called `topk`."""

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
        values, indices = (
            part.narrow(dim, start, count).contiguous().view(result[0].shape) for part in ordered
        )
        self.ranks |= name == "topk"
        return self._top(keys, dim, values, indices) if name == "topk" else (values, indices)

    def _top(self, keys: Tensor, dim: int, values: Tensor, indices: Tensor) -> Tensors:
        return values, indices

    def _note(self, name: str, ordered: Tensor, dim: int) -> None:
        near = 0.0
        if ordered.is_floating_point():
            near = _NEAR * torch.finfo(ordered.dtype).eps * scale_of(ordered)
        # Equal infinities differ by NaN.
        if not self.first and not (ordered.diff(dim=dim).abs() > near).all():
            self.first = f"{name}{place()}"


class FollowedTies(StableTies):
    """Picks what a file picked, wherever PyTorch's own scores of those are the top ones too.

    A detector ranks thousands of scores, and some always lie closer than two runtimes agree. Each
    swap moves whole rows of the output, which no margin covers without hiding real faults as well.
    """

    def __init__(self, picks: Sequence[Tensor], tolerance: Tolerance) -> None:
        super().__init__()
        self._picks, self._tolerances = list(picks), (tolerance, Tolerance(tolerance.precision))

    def _top(self, keys: Tensor, dim: int, values: Tensor, indices: Tensor) -> Tensors:
        for at, picked in enumerate(self._picks):
            if picked.shape != indices.shape or not _are_distinct_in(picked, keys, dim):
                continue
            scores = keys.gather(dim, picked)
            is_near = all(each.compare(values, scores).passes for each in self._tolerances)
            if is_near and scores.isnan().equal(values.isnan()):
                self.first = self.first or ("" if picked.equal(indices) else f"topk{place()}")
                return scores, self._picks.pop(at)
        return values, indices


def _are_distinct_in(picked: Tensor, keys: Tensor, dim: int) -> bool:
    return bool((picked < keys.shape[dim]).all() and picked.sort(dim).values.diff(dim=dim).all())
