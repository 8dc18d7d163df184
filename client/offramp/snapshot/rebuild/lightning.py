"""What is left of a LightningModule's base once training is over."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

from offramp.snapshot.rebuild.absent import left_behind

_TRAINER = left_behind(
    "Lightning's trainer, which stays on the training node. Keep it out of the exported method, or "
    "use it only `if self.training`"
)


class Hyperparameters(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class LightningModule(nn.Module):
    __jit_unused_properties__ = ("hparams", "device", "dtype")

    trainer = _TRAINER
    logger = None
    on_gpu = False
    global_rank = local_rank = 0

    @property
    def hparams(self) -> Any:
        return self._hparams

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        tensors = itertools.chain(self.parameters(), self.buffers())
        return next((t.dtype for t in tensors if t.is_floating_point()), torch.get_default_dtype())

    def log(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to log to."""

    log_dict = print = log
