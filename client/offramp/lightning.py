"""Offramp for Lightning, as `lightning` or as `pytorch_lightning`."""

from offramp.integrations.lightning_callback import ExportCallback
from offramp.integrations.lightning_io import CheckpointIO

__all__ = ["CheckpointIO", "ExportCallback"]
