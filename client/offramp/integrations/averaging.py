"""Finds the weights that a validation ran with, which need not be those that training holds.

An average of the weights (EMA) is swapped in for validation, and is out again before a callback
hears of the metrics. A schedule-free optimizer holds its average only between `eval()` and
`train()`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot.weights.checksum import Checksums, local_tensors
from offramp.snapshot.weights.collecting import is_frozen
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.sharding import Shard


def _fingerprint(inventory: Inventory) -> dict[str, int]:
    """Of the parameters alone: buffers also hold counters and metrics, which validation changes."""
    return {
        key: number
        for key, number in Checksums.of(inventory).values().items()
        if isinstance(inventory.state[key], nn.Parameter | Shard)
    }


class ValidatedWeights:
    """Keeps a copy of the weights that a validation ran with, if they will be swapped out."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._swaps: bool | None = None
        """Whether validations have ended with other weights in place. None before the first."""
        self._before: dict[str, int] | None = None
        self.validated: dict[str, int] | None = None
        self._copy: dict[str, Tensor] | None = None

    def fingerprint(self) -> dict[str, int]:
        return _fingerprint(Inventory.of(self._model))

    def reset(self) -> None:
        self._before = self.validated = self._copy = None

    def before_validation(self) -> None:
        self._before = self.fingerprint()

    def look(self) -> dict[str, int]:
        """During a validation: note the weights that are in place, and return their fingerprint."""
        inventory = Inventory.of(self._model)
        now = _fingerprint(inventory)
        if self.validated is None or now not in (self.validated, self._before):
            self.validated = now
            # A swap by a callback that runs before ours shows only when it is undone.
            may_be_swapped = self._swaps is not False or self._before not in (None, now)
            self._copy = _copy(inventory) if may_be_swapped else None
        return now

    def for_export(self) -> Mapping[str, Tensor] | None:
        """What must replace the model's present tensors. None if the validated ones are gone."""
        if self.validated is None:
            return {}
        is_in_place = self.fingerprint() == self.validated
        self._swaps = self._swaps or not is_in_place
        return {} if is_in_place else self._copy


def _copy(inventory: Inventory) -> dict[str, Tensor]:
    tensors = local_tensors(inventory).items()
    return {
        key: t.to("cpu", copy=True) for key, t in tensors if not is_frozen(inventory.state[key])
    }


def is_schedule_free(optimizer: Any) -> bool:
    flags = [group.get("train_mode") for group in getattr(optimizer, "param_groups", ())]
    flags.append(getattr(getattr(optimizer, "optimizer", optimizer), "train_mode", None))
    return callable(getattr(optimizer, "eval", None)) and any(flag is True for flag in flags)


@contextmanager
def averaged_weights(optimizers: Iterable[Any]) -> Iterator[None]:
    """Have schedule-free optimizers put their average in place, and then undo that exactly.

    Their own way back rounds, which would make a rank that exports drift from those that do not.
    """
    switched = list(filter(is_schedule_free, optimizers))
    parameters = [p for each in switched for group in each.param_groups for p in group["params"]]
    saved = [parameter.detach().clone() for parameter in parameters]
    for optimizer in switched:
        optimizer.eval()
    try:
        yield
    finally:
        for optimizer in switched:
            optimizer.train()
        with torch.no_grad():
            for parameter, values in zip(parameters, saved, strict=True):
                parameter.copy_(values)
