"""Lets a LightningModule travel without Lightning, its trainer or the secrets in its hparams."""

from __future__ import annotations

from typing import Any

from torch import nn

from offramp.snapshot.capture.selection import Reduction, Selector
from offramp.snapshot.rebuild import lightning

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_PROGRESS = ("current_epoch", "global_step")


def is_base(cls: type) -> bool:
    """Whether this is LightningModule, or one of the mixins that it is made of."""
    return cls.__module__.startswith(_PACKAGES) and (
        cls.__name__ == "LightningModule" or cls.__name__.endswith(("Mixin", "Hooks"))
    )


def stand_in(cls: type) -> type:
    return lightning.LightningModule if cls.__name__ == "LightningModule" else cls


def is_lightning(cls: type) -> bool:
    return any(base.__name__ == "LightningModule" and is_base(base) for base in cls.__mro__)


def take_state(module: nn.Module, state: dict[str, Any], selector: Selector) -> dict[str, Any]:
    """Remove Lightning's own entries from `state`, and return what travels in their place."""
    hparams = state.pop("_hparams", {})
    for name in ("_hparams_initial", "_example_input_array", "_device"):
        state.pop(name, None)
    if not selector.reach.needs("hparams"):
        hparams = {}
    if isinstance(hparams, dict):
        hparams = Reduction(lightning.Hyperparameters, selector.select("hparams", hparams))
    progress = {name: getattr(module, name) for name in _PROGRESS if selector.reach.needs(name)}
    return {"_hparams": hparams, "_trainer": None, "_fabric": None, **progress}
