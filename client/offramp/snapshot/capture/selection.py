"""What stays on the training node, and the placeholders that travel instead."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from offramp.snapshot.capture.reach import Reach, is_small_and_numeric
from offramp.snapshot.memo import per_class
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
        "offramp.exporter.Exporter",
        "offramp.client.Client",
        "offramp.job.Job",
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

    def select(self, owner: str, values: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: self._select(owner, name, value) for name, value in values.items()}

    def _select(self, owner: str, name: Any, value: Any) -> Any:
        if not isinstance(name, str) or is_small_and_numeric(value):
            return value
        return self.needed(name, value) if self.reach.needs(name) else unneeded(owner, name)
