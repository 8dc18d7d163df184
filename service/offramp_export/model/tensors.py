"""A model's tensors by name, and their widening from bfloat16."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from offramp_export.internals.widened import Widened, mapped

PROTOBUF_LIMIT = 2**31 - 2**24
"""The bytes of weights and graph that one ONNX file holds, with room for the framing."""

_MAPPED_BYTES, _ON_DEMAND_BYTES = 2**21, 2**16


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


def is_large(model: nn.Module) -> bool:
    """Whether its weights, with bfloat16 widened, are more than one ONNX file holds."""
    dense = {t for t in named_tensors(model).values() if t.layout == torch.strided}
    sizes = (t.nbytes * (2 if t.dtype == torch.bfloat16 else 1) for t in dense if not is_lazy(t))
    return sum(sizes) > PROTOBUF_LIMIT


def upcast(model: nn.Module, scratch: Path, *, on_demand: bool) -> None:
    """Widen bfloat16 to float32, which is exact. onnxruntime has few CPU kernels for bfloat16."""
    for tensor in named_tensors(model).values():
        if tensor.dtype != torch.bfloat16:
            continue
        size = tensor.nbytes if tensor.layout == torch.strided else 0
        may_wait = on_demand and size >= _ON_DEMAND_BYTES
        if not (may_wait and type(tensor) is nn.Parameter and Widened.replace(tensor, scratch)):
            wide = tensor.data.float()
            tensor.data = mapped(wide, scratch) if size >= _MAPPED_BYTES else wide


def is_held_narrow(model: nn.Module) -> bool:
    return any(isinstance(each, Widened) for each in model.parameters())


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor
