"""What a model's code asks for by name, as a worker provides it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")


class OnWorker(TorchFunctionMode):
    """CUDA means the CPU. In a model that was upcast, bfloat16 means float32."""

    def __init__(self, *, upcast: bool) -> None:
        super().__init__()
        self._upcast = upcast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to:
            args = (args[0], *map(_on_cpu, args[1:2]), *args[2:])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        if self._upcast:
            func = Tensor.float if func is Tensor.bfloat16 else func
            args, kwargs = tuple(map(_wide, args)), {k: _wide(v) for k, v in kwargs.items()}
        return func(*args, **kwargs)


def _on_cpu(device: Any) -> Any:
    is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return _CPU if is_named or type(device) is int else device


def _wide(value: Any) -> Any:
    return torch.float32 if value is torch.bfloat16 else value
