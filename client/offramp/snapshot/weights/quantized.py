"""The weights of torch's own quantization, as plain tensors: safetensors has no dtype for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def parts_of(tensor: Tensor) -> dict[str, Any]:
    """A value is `(integers - zero_point) * scale`, with one pair for all, or along `axis`."""
    parts = {"integers": tensor.int_repr()}
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return parts | {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return parts | {
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def unpacked(value: Any) -> Any:
    """An entry of a state dict, with what is quantized or packed in it taken apart."""
    if isinstance(value, Tensor):
        return parts_of(value) if value.is_quantized else value
    if isinstance(value, torch.ScriptObject) and "classes.quantized" in _type_of(value):
        return unpacked(value.__getstate__()[0])  # type: ignore[index]
    return type(value)(map(unpacked, value)) if type(value) in (tuple, list) else value


def _type_of(value: Any) -> str:
    name: str = value._type().qualified_name()
    return name.replace("classes.rnn", "classes.quantized")
