"""LSTMs that project their hidden state. ONNX's own operator has no projection."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from offramp_export.formats.onnx.translations.nodes import Value, loop, op, size_of
from offramp_export.formats.onnx.translations.registry import translates


@translates("aten::lstm.input")
def _lstm(
    x: Value,
    state: Sequence[Value],
    weights: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    directions, count = 1 + bidirectional, 3 + 2 * has_biases
    if len(weights) != num_layers * directions * count:
        return NotImplemented
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    last = []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            ordered = _reversed if index % directions else op.Identity
            start = [_typed(op.Gather(each, index), each) for each in state]
            *end, output = _direction(ordered(x), start, *weights[index * count :][:count])
            outputs.append(ordered(output))
            last.append([op.Unsqueeze(each, [0]) for each in end])
        x = op.Concat(*outputs, axis=2)
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    return x, *(op.Concat(*each, axis=0) for each in zip(*last, strict=True))


def _direction(x: Value, start: Sequence[Value], *weights: Value) -> list[Value]:
    """The last hidden state and cell, and the hidden state of every step."""
    of_input, of_hidden, projection = (op.Transpose(weights[i]) for i in (0, 1, -1))
    given = op.MatMul(x, of_input)
    for bias in weights[2:-1]:
        given = op.Add(given, bias)

    def step(time: Value, hidden: Value, cell: Value) -> list[Value]:
        gates = op.Add(op.Gather(given, time), op.MatMul(hidden, of_hidden))
        gates = op.Reshape(gates, [0, 4, -1])
        admit, keep, new, show = (op.Gather(gates, i, axis=1) for i in range(4))
        cell = op.Add(op.Mul(op.Sigmoid(keep), cell), op.Mul(op.Sigmoid(admit), op.Tanh(new)))
        hidden = _typed(op.MatMul(op.Mul(op.Sigmoid(show), op.Tanh(cell)), projection), hidden)
        return [hidden, cell, hidden]

    return loop(size_of(x, 0), step, *start)


def _reversed(x: Value) -> Value:
    return op.Slice(x, [-1], [-(2**63) + 1], [0], [-1])


def _typed(value: Value, other: Value) -> Value:
    value.dtype = other.dtype
    return value
