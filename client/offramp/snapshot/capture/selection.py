"""What stays on the training node, and the placeholders that travel instead."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from offramp.snapshot.capture.reach import Reach, is_small_and_numeric, names_in
from offramp.snapshot.memo import per_class
from offramp.snapshot.origin import is_user_module
from offramp.snapshot.rebuild import absent

_TRAINING_ONLY = frozenset(
    {
        "_io._IOBase",
        "torch.utils.data.dataloader.DataLoader",
        "torch.utils.data.dataloader._BaseDataLoaderIter",
        "torch.optim.optimizer.Optimizer",
        "torch.optim.lr_scheduler.LRScheduler",
        "torch.amp.grad_scaler.GradScaler",
        "torch.distributed.distributed_c10d.ProcessGroup",
        "torch.distributed.device_mesh.DeviceMesh",
        "torch.utils.tensorboard.writer.SummaryWriter",
        "torchmetrics.metric.Metric",
        "torchmetrics.collections.MetricCollection",
        "accelerate.accelerator.Accelerator",
        "transformers.trainer.Trainer",
        "sentence_transformers.base.model_card.BaseModelCardData",  # It quotes the training data.
        "sentence_transformers.model_card.SentenceTransformerModelCardData",
        "offramp.exporter.Exporter",
        "offramp.client.Client",
        "offramp.job.Job",
        "offramp.submit.watching.Watch",
        *(
            f"{package}.{name}"
            for package in ("lightning.pytorch", "pytorch_lightning")
            for name in ("trainer.trainer.Trainer", "core.datamodule.LightningDataModule")
        ),
        *(
            f"{package}.{name}"
            for package in ("lightning.fabric", "lightning_fabric")
            for name in ("fabric.Fabric", "loggers.logger.Logger")
        ),
    }
)

_NUMBERS = frozenset({type(None), bool, int, float})
_SCALARS = _NUMBERS | {str}
_BULK_BYTES = 2**20
_ACCELERATOR = re.compile(r"(cuda|xpu|mps)(:\d+)?")


class Reduction:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


@per_class
def is_training_only(cls: type) -> bool:
    return any(f"{base.__module__}.{base.__qualname__}" in _TRAINING_ONLY for base in cls.__mro__)


def why_training_only(cls: type) -> str:
    return (
        f"a {cls.__qualname__}, which belongs to training and stays on the training node. Keep it "
        "out of the exported method, or use it only `if self.training`"
    )


def unneeded(owner: str, name: str) -> Reduction:
    return Reduction(absent.left_behind, absent.why_unneeded(f"{owner}.{name}"))


class Selector:
    """Keeps the attributes and globals that an export may need, and replaces the others."""

    def __init__(self, reach: Reach, *, on_accelerator: bool) -> None:
        self.reach = reach
        self.on_accelerator = on_accelerator
        self.doubtful: dict[str, int] = {}
        """The size of each large attribute that travels, though nothing clearly reads it."""

    def needed(self, name: str, value: Any) -> Any:
        self.reach.read_value(value)
        return self.moved(name, value)

    def moved(self, name: str, value: Any) -> Any:
        """The value, unless it names the model's own device: on the worker that is the CPU."""
        if self.on_accelerator and "device" in name.lower():
            if type(value) is torch.device and value.type != "meta":
                return torch.device("cpu")
            if type(value) is str and _ACCELERATOR.fullmatch(value):
                return "cpu"
        return value

    def without_data(self, cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
        """Leave behind a dataset on a module, unless the user's code or its class names it."""
        left = {}
        for name, value in attributes.items():
            if type(value) in _SCALARS or (size := _size_of(value)) < _BULK_BYTES:
                continue
            libraries = (base for base in cls.__mro__ if not is_user_module(base.__module__))
            if any(name in names_in(base) for base in libraries if base is not nn.Module):
                continue
            if not self.reach.may_name(name):
                left[name] = unneeded(cls.__name__, name)
            elif not self.reach.reads_own(name):
                self.doubtful[f"{cls.__name__}.{name}"] = size
        return attributes | left

    def select(self, owner: str, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: self._select(owner, name, value) for name, value in values.items()}

    def _select(self, owner: str, name: Any, value: Any) -> Any:
        if not isinstance(name, str) or is_small_and_numeric(value):
            return value
        return self.needed(name, value) if self.reach.needs(name) else unneeded(owner, name)


def _size_of(value: Any, depth: int = 4) -> int:
    """Roughly, the bytes of data in a value. A sequence is judged by its first item."""
    kind = type(value)
    if kind is tuple and len(value) <= 8 and _NUMBERS.issuperset(map(type, value)):
        return 0  # A kernel's size or the like, of which a model has thousands.
    if issubclass(kind, nn.Parameter) or not depth:
        return 0
    if issubclass(kind, torch.Tensor):
        return int(value.numel() * value.element_size())
    if issubclass(kind, np.ndarray):
        return int(value.nbytes)
    if kind in (str, bytes):
        return len(value)
    if kind in (list, tuple) and len(value) > 8:
        return len(value) * (8 + _size_of(value[0], depth - 1))
    if kind in (list, tuple):
        return sum(_size_of(item, depth - 1) for item in value)
    if kind is dict or issubclass(kind, Dataset):
        items = getattr(value, "__dict__", {}) if issubclass(kind, Dataset) else value
        return (
            _size_of(list(items.values()), depth - 1)
            if len(items) > 64
            else sum(_size_of(item, depth - 1) for item in items.values())
        )
    return 0
