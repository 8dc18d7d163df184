"""A model's tensors by name, and their widening from bfloat16."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MAPPED_BYTES = 2**22


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes, under every name that they have."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, value in holder.items():
                if isinstance(value, Tensor):
                    found[f"{prefix}.{name}" if prefix else name] = value
    return found


def has_bfloat16(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.dtype == torch.bfloat16 for tensor in tensors)


def upcast(model: nn.Module, scratch: Path) -> None:
    """Widen bfloat16 to float32, which is exact. onnxruntime has few CPU kernels for bfloat16.

    Large results lie in files, as the weights did, so the kernel can take their memory back.
    """
    for tensor in named_tensors(model).values():
        if tensor.dtype == torch.bfloat16:
            wide = tensor.data.float()
            is_large = wide.layout == torch.strided and wide.nbytes >= _MAPPED_BYTES
            tensor.data = _mapped(wide, scratch) if is_large else wide


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.contiguous().numpy().data)
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(
            tensor.shape
        )


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


class Float32ForBfloat16(TorchFunctionMode):
    """Keeps an upcast model in float32 where its code asks for bfloat16 by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            func = Tensor.float
        keywords = {name: self._widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._widen, args), **keywords)

    @staticmethod
    def _widen(value: Any) -> Any:
        return torch.float32 if value is torch.bfloat16 else value
