"""Reads the 4-bit weights that bitsandbytes has repacked for a CPU with AVX512-BF16.

A layer repacks itself at its first call in eval mode. Its `state_dict()` undoes that in place, but
leaves the scales transposed or quantizes them again, which changes the live model.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_ROWS = 32
"""How many rows of a repacked weight are interleaved."""


def is_repacked(packing: Any) -> bool:
    return bool(getattr(packing, "packing_format_for_cpu", False))


@contextmanager
def standing_aside(modules: Iterable[nn.Module]) -> Iterator[dict[int, Tensor]]:
    """Layers hold twins in the usual layout meanwhile. Gives the own weights by their twins' id."""
    # A TorchScript module's parameters are no dict.
    weights = ((module, dict(module._parameters.items()).get("weight")) for module in modules)
    own = {m: w for m, w in weights if w is not None and _is_repacked_weight(w)}
    twins = {module: _twin(weight) for module, weight in own.items()}
    try:
        for module, twin in twins.items():
            module._parameters["weight"] = twin
        yield {id(twin): own[module] for module, twin in twins.items()}
    finally:
        for module, weight in own.items():
            module._parameters["weight"] = weight


def usual(packing: Any) -> Any:
    """A repacked `QuantState` as it was, but with the rounded scales that the layer now uses."""
    before = copy.copy(packing)
    before.absmax = packing.absmax.T.flatten().float()
    before.dtype, before.packing_format_for_cpu = packing.original_dtype, False
    before.offset = before.state2 = None
    return before


def as_sent(tensor: Tensor) -> Tensor:
    return _twin(tensor) if _is_repacked_weight(tensor) else tensor


def _is_repacked_weight(tensor: Tensor) -> bool:
    return is_repacked(vars(tensor).get("quant_state"))


def _twin(weight: Any) -> nn.Parameter:
    packing, pairs = weight.quant_state, weight.data.view(-1, _ROWS)
    codes = torch.cat([pairs & 15, pairs >> 4], dim=1).view(-1, weight.shape[1], _ROWS, 2)
    packed = (codes[..., 0] << 4 | codes[..., 1]).mT.reshape(packing.original_qshape)
    twin: nn.Parameter = copy.copy(weight)
    twin.data = packed.view(getattr(packing, "original_storage_type", torch.uint8))
    vars(twin)["quant_state"] = usual(packing)
    return twin
