"""Offramp for the `Trainer` of Transformers."""

from offramp.integrations.trainer_callback import ExportCallback

__all__ = ["ExportCallback"]
