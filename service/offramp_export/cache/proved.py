"""What is proved of a graph once: that it is the model at every size that was probed.

Later jobs prove their own weights on every other probe, and take turns at these sizes.
"""

from __future__ import annotations

import math

import torch
from msgspec import Struct
from torch import nn

from offramp.snapshot.options import Axis
from offramp_export.internals.widened import as_held
from offramp_export.model.tensors import named_tensors
from offramp_export.reference.reference import ProbeSummary, Reference

SHARES = 5
"""A prime, so that models which alternate within one run still get every share."""

_GROWTH = 4
_NEGLIGIBLE = 1e-4


class Proved(Struct, frozen=True):
    job: str
    probes: list[ProbeSummary]
    behind_branches: list[dict[str, int]]
    """Sizes at which other Python code runs than the key has seen. Every job probes them."""
    axes: dict[str, Axis]
    caveats: list[str]
    magnitudes: dict[str, float]

    @staticmethod
    def of(reference: Reference, job: str) -> Proved:
        beyond = (reference.beyond(each) for each in reference.boundaries if each.in_python)
        behind_branches = [dict(probe.sizes) for probe in beyond if probe]
        return Proved(
            job,
            reference.size_summaries(),
            behind_branches,
            dict(reference.signature.axes),
            list(reference.caveats),
            _magnitudes(reference.flat.model),
        )

    def outgrown_by(self, model: nn.Module) -> str | None:
        """A tensor that counts for much more than it did, such as an adapter that began at zero.

        The probes could not see a fault in the part of the graph that it scales.
        """
        for name, now in _magnitudes(model).items():
            if now > _GROWTH * max(self.magnitudes.get(name, 0), _NEGLIGIBLE):
                return name
        return None

    def apply(self, reference: Reference, turn: int | None) -> None:
        """Take over the findings, and probe this turn's share of the sizes. None probes all."""
        reference.take_over(self.probes, self.axes, self.caveats)
        sizes = [each.sizes for each in self.probes if reference.signature.allows(each.sizes)]
        share = sizes if turn is None else sizes[turn % SHARES :: SHARES]
        for each in (*self.behind_branches, *share):
            reference.first_accepted([each])


def _magnitudes(model: nn.Module) -> dict[str, float]:
    """The root mean square of each dense tensor of real numbers, where that is finite."""
    found = {
        name: float(torch.linalg.vector_norm(as_held(tensor))) / math.sqrt(tensor.numel())
        for name, tensor in named_tensors(model).items()
        if tensor.dtype in (torch.float16, torch.float32, torch.float64)
        if tensor.layout == torch.strided and tensor.numel()
    }
    return {name: value for name, value in found.items() if math.isfinite(value)}
