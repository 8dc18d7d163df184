"""Nodes that make a file reject an input. onnxruntime itself checks ranks and fixed sizes.

ONNX has no assertion. A violation indexes past the end of a table, in a node whose name says what
is wrong. Values that the graph needs pass through the result, so no optimizer removes the check.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes
from offramp_export.model.signature import Signature

Violation = tuple[ir.Value, str]
"""A boolean, and what must hold if it is true."""


class Rejects(NamedTuple):
    """The names of the inputs that must not hold such values."""

    nan: Collection[str] = ()
    infinity: Collection[str] = ()


def _checked(nodes: Nodes, value: ir.Value, violations: Sequence[Violation]) -> ir.Value:
    """`value` has one element."""
    for violated, message in violations:
        index = nodes.add("Reshape", nodes.cast(violated, ir.DataType.INT64), nodes.constant([1]))
        value = nodes.add("Gather", value, index, name=message)
    return value


def guard_axes(graph: ir.Graph, inputs: Sequence[ir.Value], signature: Signature) -> None:
    users = {value: value.uses() for value in inputs}
    nodes = Nodes()
    if not (violations := list(_of_axes(nodes, inputs, signature))):
        return
    zero = _checked(nodes, nodes.constant([0]), violations)
    for value, spec in zip(inputs, signature.inputs, strict=True):
        if users[value] and any(isinstance(size, str) for size in spec.shape):
            same = nodes.add("Reshape", value, nodes.add("Add", nodes.add("Shape", value), zero))
            same.type, same.shape = value.type, value.shape
            for user, slot in users[value]:
                user.replace_input_with(slot, same)
    graph.insert_before(graph[0], nodes)


def _of_axes(nodes: Nodes, inputs: Sequence[ir.Value], signature: Signature) -> Iterator[Violation]:
    for name, axis in signature.axes.items():
        places = signature.places(name)
        if len(places) == 1 and axis.min is axis.max is axis.multiple_of is None:
            continue
        first, *others = (
            nodes.add("Gather", nodes.add("Shape", inputs[index]), nodes.constant([dim]))
            for index, dim in places
        )
        for other, (index, dim) in zip(others, places[1:], strict=True):
            message = f"axis {dim} of {signature.inputs[index].name} must have the size of {name}"
            yield nodes.add("Not", nodes.add("Equal", first, other)), message
        if axis.min is not None:
            less = nodes.add("Less", first, nodes.constant(axis.min))
            yield less, f"{name} must be at least {axis.min}"
        if axis.max is not None:
            greater = nodes.add("Greater", first, nodes.constant(axis.max))
            yield greater, f"{name} must be at most {axis.max}"
        if axis.multiple_of is not None:
            rest = nodes.add("Mod", first, nodes.constant(axis.multiple_of))
            yield (
                nodes.cast(rest, ir.DataType.BOOL),
                f"{name} must be a multiple of {axis.multiple_of}",
            )


def guard_values(
    graph: ir.Graph, inputs: Sequence[ir.Value], rejects: Rejects, branches: Sequence[Violation]
) -> None:
    """The outputs are multiplied by 1. A runtime that reads 0 past a table's end makes that NaN."""
    nodes = Nodes()

    def has_nan(x: ir.Value) -> ir.Value:
        return nodes.add("IsNaN", nodes.add("ReduceL1", x, keepdims=0))

    violations = [
        (has_nan(x), f"{x.name} must not hold NaN") for x in inputs if x.name in rejects.nan
    ]
    for x in (each for each in inputs if each.name in rejects.infinity):
        marks = nodes.add("Equal", nodes.add("Abs", x), nodes.constant(math.inf, x.dtype))
        count = nodes.add("ReduceL1", nodes.cast(marks, ir.DataType.FLOAT), keepdims=0)
        violations.append((nodes.cast(count, ir.DataType.BOOL), f"{x.name} must be finite"))
    if not (violations := [*violations, *branches]):
        return
    found = _checked(nodes, nodes.constant([1], ir.DataType.FLOAT), violations)
    one = nodes.add("Squeeze", nodes.add("Div", found, found))
    for index, output in enumerate(graph.outputs):
        times = "And" if output.dtype == ir.DataType.BOOL else "Mul"
        same = graph.outputs[index] = nodes.add(times, output, nodes.cast(one, output.dtype))
        same.name, same.type, same.shape = output.name, output.type, output.shape
        # An exporter may give two outputs' sizes one name, and onnxruntime then one buffer.
        output.name = output.shape = None
    graph.extend(nodes)
