"""How far a reduced language model lies from the model, by the tokens that it would choose."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace
from torch import Tensor

from offramp_export.manifest import FormatEntry

_ROWS = 64  # A vocabulary may have 260,000 tokens.
_ENOUGH = 50  # Among fewer positions, near ties decide the share.


@dataclass(frozen=True)
class Closeness:
    kl_divergence: float
    """Of the file's next token from PyTorch's, in nats, as a mean over the positions."""
    same_top_token: float
    """The share of positions at which both put the same token first."""
    positions: int = 0

    @staticmethod
    def of(logits: Iterable[tuple[Tensor, Tensor]]) -> Closeness:
        """From PyTorch's and the file's, with a row for each position."""
        total, same, count = 0.0, 0, 0
        for pair in logits:
            for rows in zip(*(each.split(_ROWS) for each in pair), strict=True):
                theirs, ours = (each.double().log_softmax(-1) for each in rows)
                terms = (theirs.exp() * (theirs - ours)).where(theirs.exp() > 0, 0)
                total += float(terms.sum().nan_to_num(math.inf, math.inf))
                same += int((theirs.argmax(-1) == ours.argmax(-1)).sum())
                count += len(ours)
        return Closeness(max(total / count, 0), same / count, count)

    def into(self, entry: FormatEntry) -> FormatEntry:
        return replace(entry, kl_divergence=self.kl_divergence, same_top_token=self.same_top_token)

    def objection(self, limit: Closeness) -> str:
        if self.kl_divergence > limit.kl_divergence:
            return (
                f"its KL divergence from the model is {self.kl_divergence:.3g}, and "
                f"{limit.kl_divergence:g} is allowed"
            )
        if self.same_top_token < limit.same_top_token and self.positions >= _ENOUGH:
            return (
                f"it picks the model's top token at {self.same_top_token:.0%} of the positions, "
                f"and {limit.same_top_token:.0%} are required"
            )
        return ""


# docs/reference/language-models.md has the measurements behind them.
EIGHT_BITS, FOUR_BITS = Closeness(0.05, 0.8), Closeness(0.5, 0.55)
