"""The option `promote`."""

from __future__ import annotations

import math

from msgspec import Struct

from offramp.config import direction, names
from offramp.config.direction import Mode
from offramp.errors import UsageError


class _Alias(Struct, frozen=True):
    alias: str


class Promotion(_Alias, frozen=True, kw_only=True):
    """A rule by which a job with an `Evaluation` takes an alias.

    The alias moves if the format's score is within `max_drop` of PyTorch's, and no worse than that
    format's in the job that has the alias. Of two equal scores, the later submission's wins.

    Attributes:
        alias: Such as `"production"`.
        metric: One of the names that `score` returns.
        format: The one that will be served, such as `"onnx-int8"`.
        max_drop: How much worse than PyTorch's its score may be, in the metric's own unit.
        mode: Whether `"min"` or `"max"` is better. It is needed unless the metric's name says so.

    Raises:
        UsageError: One of these is wrong.
    """

    metric: str
    format: str
    max_drop: float
    mode: Mode | None = None

    def __post_init__(self) -> None:
        if not names.is_name(self.alias) or self.alias.lower() in ("best", "latest"):
            raise UsageError(
                f"{self.alias!r} cannot be an alias. Spell it like a run's name, and not as `best` "
                "or `latest`, which the server keeps itself."
            )
        for name in ("metric", "format"):
            if not names.check_label(f"`{name}`", getattr(self, name)):
                raise UsageError(f"A promotion needs a `{name}`.")
        if type(self.max_drop) not in (int, float) or not 0 <= self.max_drop < math.inf:
            raise UsageError(f"`max_drop` must be a finite number from 0, not {self.max_drop!r}.")
        if self.direction not in ("min", "max"):
            raise UsageError(f'For {self.metric!r}, pass mode="min" or mode="max".')

    @property
    def direction(self) -> Mode | None:
        """`mode`, or else what the metric's name says."""
        return self.mode or direction.of_name(self.metric)
