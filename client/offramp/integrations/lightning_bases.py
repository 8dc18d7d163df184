"""Base classes that satisfy `lightning` and `pytorch_lightning`, whichever are installed."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}


def _joined(module: str, name: str) -> type:
    installed = [path for package, path in _PACKAGES.items() if importlib.util.find_spec(package)]
    if not installed:
        raise ModuleNotFoundError(
            "offramp.lightning needs Lightning: pip install lightning", name="lightning"
        )
    bases = (getattr(importlib.import_module(f"{path}.{module}"), name) for path in installed)
    return type(name, tuple(dict.fromkeys(bases)), {"__module__": __name__})


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback
    from lightning.pytorch.plugins import CheckpointIO
else:
    Callback = _joined("callbacks", "Callback")
    CheckpointIO = _joined("plugins", "CheckpointIO")

__all__ = ["Callback", "CheckpointIO"]
