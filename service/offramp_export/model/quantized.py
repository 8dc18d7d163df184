"""Plain PyTorch in place of the layers of `quantize_dynamic`, whose kernels no exporter knows.

They keep their 8-bit weights, and round their inputs just as the kernels do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized import dynamic

from offramp.snapshot.weights.quantized import parts_of

_LEAST_STEP = 6.1e-5


def is_dynamic(module: nn.Module) -> bool:
    return isinstance(module, dynamic.Linear | dynamic.LSTM | dynamic.GRU)


def plain(module: Any) -> nn.Module:
    if isinstance(module, dynamic.Linear):
        linear = Linear(module.weight(), module.bias())
        return nn.Sequential(linear, nn.ReLU()) if "ReLU" in type(module).__name__ else linear
    return Recurrent(module) if is_dynamic(module) else module


class Linear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.is_float16 = not weight.is_quantized
        self.bias = None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
        if self.is_float16:
            self.integers = nn.Buffer(weight.half())
            return
        parts = parts_of(weight)
        self.integers = nn.Buffer(parts["integers"])
        self.scale = nn.Buffer(torch.as_tensor(parts["scale"]).float().flatten())
        self.zero_point = nn.Buffer(torch.as_tensor(parts["zero_point"]).float().view(-1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self.is_float16:
            return nn.functional.linear(x, self.integers.float(), self.bias)
        # x86 kernels use 7 bits, so that their sums do not saturate.
        top = 255 if torch.backends.quantized.engine == "qnnpack" else 127
        low, high = x.min().clamp(max=0).double(), x.max().clamp(min=0).double()
        step = torch.where(high > low, (high - low) / top, 0.1).clamp(min=_LEAST_STEP)
        zero = (-low / step).round().clamp(0, top).float()
        steps = (x * step.float().reciprocal() + zero).round().clamp(0, 255) - zero
        sums = nn.functional.linear(steps, self.integers.float() - self.zero_point)
        result = sums * (step.float() * self.scale)
        return result if self.bias is None else result + self.bias


class Recurrent(nn.Module):
    """An LSTM or a GRU. All steps' inputs share one range, and each hidden state has its own."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.is_lstm = isinstance(layer, dynamic.LSTM)
        self.batch_first, self.directions = layer.batch_first, 1 + layer.bidirectional
        self.hidden_size, self.num_layers = layer.hidden_size, layer.num_layers
        weights, biases = layer.get_weight(), layer.get_bias()
        self.of_input, self.of_hidden = (
            nn.ModuleList(
                Linear(weight, biases[name.replace("weight", "bias")])
                for name, weight in weights.items()
                if side in name
            )
            for side in ("_ih", "_hh")
        )

    def flatten_parameters(self) -> None:
        pass

    def forward(self, x: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        x = x.transpose(0, 1) if self.batch_first else x
        zeros = x.new_zeros(len(self.of_input), x.shape[1], self.hidden_size)
        hidden, cell = (zeros, zeros) if hx is None else hx if self.is_lstm else (hx, zeros)
        last = []
        for first in range(0, len(self.of_input), self.directions):
            outputs = []
            for index in range(first, first + self.directions):
                backwards = [0] if index > first else []
                given = self.of_input[index](x).flip(backwards)
                output, *end = self._run(self.of_hidden[index], given, hidden[index], cell[index])
                outputs.append(output.flip(backwards))
                last.append(end)
            x = torch.cat(outputs, -1)
        hidden, cell = map(torch.stack, zip(*last, strict=True))
        return x.transpose(0, 1) if self.batch_first else x, (
            hidden,
            cell,
        ) if self.is_lstm else hidden

    def _run(self, layer: nn.Module, given: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        outputs = []
        for time in range(given.shape[0]):
            if self.is_lstm:
                admit, keep, new, show = (given[time] + layer(hidden)).chunk(4, -1)
                cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
                hidden = show.sigmoid() * cell.tanh()
            else:
                ours, theirs = given[time].chunk(3, -1), layer(hidden).chunk(3, -1)
                new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
                hidden = (hidden - new) * (ours[1] + theirs[1]).sigmoid() + new
            outputs.append(hidden)
        return [torch.stack(outputs), hidden, cell]
