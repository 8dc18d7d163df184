"""Sums of many terms.

onnxruntime adds float32 terms one after another, so its error grows with their number: the mean of
a million is off by up to 0.6%. PyTorch adds them in a tree, or in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes, constant_of, typed_like

DOUBLE = ir.DataType.DOUBLE
_NARROW = (ir.DataType.FLOAT, ir.DataType.FLOAT16)

# Up to these many terms the error stays near 1e-6. Adjacent terms are summed in SIMD lanes.
_ADJACENT, _STRIDED, _RUNNING = 2**15, 2**10, 2**5

Wide = Callable[[Nodes, ir.Node, ir.Value], ir.Value]
"""Computes a node's result from its first input in float64."""


def _same(nodes: Nodes, node: ir.Node, x: ir.Value) -> ir.Value:
    return nodes.again(node, x)[0]


def _when_long(
    nodes: Nodes, node: ir.Node, axes: Sequence[int] | None, most: int, wide: Wide = _same
) -> list[ir.Value] | None:
    """In float64 if `axes` hold more than `most` elements. Usual sizes keep their speed."""
    x = node.inputs[0]
    if x is None or x.dtype not in _NARROW:
        return None

    def widened(into: Nodes) -> ir.Value:
        return typed_like(into.cast(wide(into, node, into.cast(x, DOUBLE)), x.dtype), x)

    sizes: list[Any] = [None] if x.shape is None else list(x.shape)
    sizes = sizes if axes is None or x.shape is None else [sizes[axis] for axis in axes]
    if all(isinstance(size, int) for size in sizes):
        return [widened(nodes)] if math.prod(sizes) > most else None
    count = nodes.add("Shape", x)
    count = count if axes is None else nodes.add("Gather", count, nodes.constant(list(axes)))
    is_long = nodes.add("Greater", nodes.add("ReduceProd", count, keepdims=0), nodes.constant(most))
    long, short = Nodes(), Nodes()
    return [
        nodes.add(
            "If",
            is_long,
            then_branch=long.as_graph([widened(long)]),
            else_branch=short.as_graph([typed_like(short.again(node)[0], x)]),
        )
    ]


def _rank(node: ir.Node) -> int | None:
    x = node.inputs[0]
    return None if x is None or x.shape is None else len(x.shape)


def _reduction(nodes: Nodes, node: ir.Node) -> list[ir.Value] | None:
    given = node.inputs[1] if len(node.inputs) > 1 else None
    axes, rank = node.attributes.get_ints("axes") or constant_of(given), _rank(node)
    if not axes:  # All of them, or some that are not known yet.
        return _when_long(nodes, node, None, _ADJACENT if given is None else _STRIDED)
    axes = [axes] if isinstance(axes, int) else axes
    from_end = sorted(axis - rank if axis >= 0 and rank else axis for axis in axes)
    is_adjacent = from_end == list(range(-len(axes), 0))
    return _when_long(nodes, node, axes, _ADJACENT if is_adjacent else _STRIDED)


def _running_sum(nodes: Nodes, node: ir.Node) -> list[ir.Value] | None:
    axis = constant_of(node.inputs[1])
    return _when_long(nodes, node, [axis] if isinstance(axis, int) else axis, _RUNNING)


def _over_space(wide: Wide, nodes: Nodes, node: ir.Node) -> list[ir.Value] | None:
    rank = _rank(node)
    return _when_long(nodes, node, range(2, rank) if rank else None, _ADJACENT, wide)


def _means(nodes: Nodes, x: ir.Value) -> ir.Value:
    """Of each channel, with the rank of `x`. `ReduceMean` would take its axes by the opset."""
    rows = nodes.add("Reshape", x, nodes.constant([0, 0, -1]))
    count = nodes.cast(nodes.add("Gather", nodes.add("Shape", rows), nodes.constant(2)), DOUBLE)
    means = nodes.add("Div", nodes.add("ReduceSum", rows, nodes.constant([2])), count)
    return nodes.add("Reshape", means, _channel_shape(nodes, x, [0, 0]))


def _channel_shape(nodes: Nodes, x: ir.Value, first: list[int]) -> ir.Value:
    others = nodes.add("Sub", nodes.add("Shape", nodes.add("Shape", x)), nodes.constant([2]))
    ones = nodes.add("Expand", nodes.constant([1]), others)
    return nodes.add("Concat", nodes.constant(first), ones, axis=0)


def _instance_norm(nodes: Nodes, node: ir.Node, x: ir.Value) -> ir.Value:
    centred = nodes.add("Sub", x, _means(nodes, x))
    epsilon = nodes.constant(node.attributes.get_float("epsilon", 1e-5), DOUBLE)
    variance = nodes.add("Add", _means(nodes, nodes.add("Mul", centred, centred)), epsilon)
    scale, bias = (
        nodes.add("Reshape", nodes.cast(each, DOUBLE), _channel_shape(nodes, x, [1, -1]))
        for each in node.inputs[1:]
        if each is not None
    )
    factor = nodes.add("Div", scale, nodes.add("Sqrt", variance))
    return nodes.add("Add", nodes.add("Mul", centred, factor), bias)


def _fourier(length_at: int, nodes: Nodes, node: ir.Node) -> list[ir.Value] | None:
    """For other lengths than powers of two, float32 is a hundred times less exact than PyTorch."""
    x, length = node.inputs[0], constant_of([*node.inputs, None, None, None][length_at])
    if x is None or x.dtype not in _NARROW or (isinstance(length, int) and length.bit_count() == 1):
        return None
    floats = (0, 2) if node.op_type == "STFT" else (0,)
    inputs = [nodes.cast(v, DOUBLE) if v and i in floats else v for i, v in enumerate(node.inputs)]
    return [nodes.cast(nodes.again(node, *inputs)[0], x.dtype)]


def _scatter(nodes: Nodes, node: ir.Node) -> list[ir.Value] | None:
    """The threads of `ScatterND` lose each other's updates. `ScatterElements` has no such race."""
    if (reduction := node.attributes.get_string("reduction", "none")) == "none":
        return None
    data, indices, updates = node.inputs
    shape, zero, one = nodes.add("Shape", data), nodes.constant(0), nodes.constant(1)
    numbers = nodes.add("Range", zero, nodes.add("Size", data), one)
    places = nodes.add("GatherND", nodes.add("Reshape", numbers, shape, allowzero=1), indices)
    flat = (nodes.add("Reshape", each, nodes.constant([-1])) for each in (data, places, updates))
    result = nodes.add("ScatterElements", *flat, reduction=reduction)
    return [nodes.add("Reshape", result, shape, allowzero=1)]


_REDUCTIONS = ("Sum", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")

REPAIRS: dict[str, Any] = {
    **{f"Reduce{name}": _reduction for name in _REDUCTIONS},
    "CumSum": _running_sum,
    "GlobalAveragePool": partial(_over_space, lambda nodes, _, x: _means(nodes, x)),
    "InstanceNormalization": partial(_over_space, _instance_norm),
    "DFT": partial(_fourier, 1),
    "STFT": partial(_fourier, 3),
    "ScatterND": _scatter,
}
