"""Plain PyTorch in place of the layers and the quantized weights of GPU libraries."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

AS_SENT = "_as_sent"
"""The attribute under which a dequantized weight keeps the tensor that the trainer has."""

Blocks = tuple[Tensor, Tensor, int]
"""A table of values, a scale for each block of elements, and the size of a block."""


def from_4_bits(
    packed: Tensor,
    blocks: Blocks,
    nested: tuple[Blocks, Tensor] | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> nn.Parameter:
    """A weight of bitsandbytes. `nested` says how its scales are themselves quantized.

    It is rounded to the first of `dtypes`, as in the trainer, and held in the second.
    """
    table, scales, size = blocks
    if nested:
        scales = _looked_up(scales, *nested[0]) + nested[1]
    pairs = packed.detach().flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()[: math.prod(shape)]
    values = _looked_up(codes, table, scales, size).view(shape)
    return _dequantized(values.to(dtypes[0]).to(dtypes[1]), packed)


def from_8_bits(rows: Tensor, largest: Tensor, dtype: torch.dtype) -> nn.Parameter:
    """A weight of LLM.int8(), with the largest magnitude of each row."""
    return _dequantized((rows.detach() * largest.view(-1, 1).float() / 127).to(dtype), rows)


def _looked_up(codes: Tensor, table: Tensor, scales: Tensor, size: int) -> Tensor:
    values = table.float()[codes.flatten().int()]
    return values.mul_(scales.flatten().float().repeat_interleave(size)[: len(values)])


def _dequantized(values: Tensor, as_sent: Tensor) -> nn.Parameter:
    weight = nn.Parameter(values, requires_grad=False)
    vars(weight)[AS_SENT] = as_sent
    return weight


class OffsetRMSNorm(nn.Module):
    """Scales by `offset + weight`, as Gemma's does with an offset of 1."""

    weight: Tensor | None
    variance_epsilon: float
    offset: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.float()
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.variance_epsilon)
        if self.weight is not None:
            x = x * (self.offset + self.weight.float())
        return x.to(hidden_states.dtype)


class GatedMLP(nn.Module):
    projections: tuple[str, ...]
    """The names of its layers: the gate and the other input, or one for both, and the output."""
    is_gelu: bool
    multipliers: tuple[float, float]
    """For the gate and for the product."""

    def forward(self, x: Tensor) -> Tensor:
        *inward, down = (getattr(self, name) for name in self.projections)
        gate, up = (layer(x) for layer in inward) if len(inward) > 1 else inward[0](x).chunk(2, -1)
        gate = gate * self.multipliers[0]
        gate = functional.gelu(gate, approximate="tanh") if self.is_gelu else functional.silu(gate)
        result: Tensor = down(gate * up * self.multipliers[1])
        return result


class Experts(nn.Module):
    gate_up_proj: Tensor
    down_proj: Tensor

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, _, width = self.gate_up_proj.shape
        chosen, k = top_k_index.reshape(-1), top_k_index.shape[-1]
        order = chosen.argsort(stable=True)
        ends = (chosen[:, None] <= torch.arange(experts)).sum(0).int()
        rows = hidden_states.reshape(-1, width)[order // k]
        gate, up = torch._grouped_mm(rows, self.gate_up_proj.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(functional.silu(gate) * up, self.down_proj.mT, ends)
        weighted = rows[order.argsort()] * top_k_weights.reshape(-1, 1)
        return weighted.view(-1, k, width).sum(1).view_as(hidden_states).to(hidden_states.dtype)


class ReLUSquared(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.relu().square()
