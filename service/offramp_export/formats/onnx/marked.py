"""Turns the places that `trace.markers` marked into ONNX loops, and into conditions to guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes, typed_like
from offramp_export.formats.onnx.internals import add_node, new_value
from offramp_export.formats.onnx.translations.registry import translates

_FORBIDDEN = "offramp.forbidden."

_DOMAIN = "offramp"


def _mark(name: str, inputs: Sequence[ir.Value], count: int, **attributes: Any) -> list[ir.Value]:
    outputs = [new_value(None) for _ in range(count)]
    add_node(ir.node(name, inputs, attributes, domain=_DOMAIN, outputs=outputs))
    return outputs


@translates("offramp::open_loop")
def _open(count: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
    return _typed(_mark("Open", [count, *state], 1 + len(state)), [count, *state])


@translates("offramp::close_loop")
def _close(turn: ir.Value, count: Any, state: list[ir.Value], steps: list[ir.Value]) -> Any:
    given = [*state, *steps]
    return _typed(_mark("Close", [turn, *given], len(given), state=len(state)), given)


@translates("offramp::forbid")
def _forbid(output: ir.Value, condition: ir.Value, message: str) -> ir.Value:
    return _mark("Forbid", [output, condition], 1, message=message)[0]


@translates("offramp::attended")
def _attended(output: ir.Value, given: list[ir.Value], scale: float, softcap: float) -> ir.Value:
    return _mark("Attended", [output, *given], 1, scale=float(scale), softcap=float(softcap))[0]


def _typed(values: list[ir.Value], like: Sequence[ir.Value]) -> list[ir.Value]:
    return list(map(typed_like, values, like))


def resolve(model: ir.Model) -> None:
    """Call it before anything reorders the nodes. An inner loop closes first."""
    graph = model.graph
    for node in [node for node in graph if node.domain == _DOMAIN]:
        if node.op_type == "Close":
            _roll(graph, node)
        elif node.op_type == "Forbid":
            nodes = Nodes()
            condition = nodes.cast(node.inputs[1], ir.DataType.BOOL)
            message = node.attributes["message"].as_string()
            graph.metadata_props[f"{_FORBIDDEN}{len(graph.outputs)}"] = message
            nodes.replace(node, [nodes.add("Identity", node.inputs[0])])
            condition.dtype = ir.DataType.BOOL
            graph.outputs.append(condition)
    model.opset_imports.pop(_DOMAIN, None)


def take_forbidden(graph: ir.Graph) -> list[tuple[ir.Value, str]]:
    """The conditions with their messages. As extra outputs, they have outlasted the optimizer."""
    found = []
    while message := graph.metadata_props.pop(f"{_FORBIDDEN}{len(graph.outputs) - 1}", None):
        found.append((graph.outputs.pop(), message))
    return found


def _roll(graph: ir.Graph, close: Any) -> None:
    turn, *results = close.inputs
    opening, order = turn.producer(), list(graph)
    body = Nodes(order[order.index(opening) + 1 : order.index(close)])
    before = Nodes()
    _copy_for_outside(opening, body, close, before)

    count, *state = opening.inputs
    found = [typed_like(ir.Value(), each) for each in opening.outputs]
    found[0].shape = ir.Shape([])
    for old, new in zip(opening.outputs, found, strict=True):
        old.replace_all_uses_with(new)
    results = list(close.inputs[1:])
    for result in results[len(state) : close.attributes["state"].as_int()]:
        state.append(before.constant([], result.dtype))  # No turn reads it.
        found.append(typed_like(ir.Value(), result))

    graph.remove(body)
    going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    steps = body.as_graph([going, *results], [found[0], going, *found[1:]])
    inputs = [count, before.constant(True, ir.DataType.BOOL), *state]
    before.append(ir.node("Loop", inputs, {"body": steps}, num_outputs=len(results)))
    before.replace(close, before[-1].outputs)
    graph.remove(opening, safe=True)


def _copy_for_outside(opening: Any, body: Nodes, close: ir.Node, before: Nodes) -> None:
    """The exporter computes a size or a constant once, where it is first needed, as in a body."""
    inside = {close, *body, *(node for each in body for node in _nested(each))}
    copies = dict(zip(opening.outputs[1:], opening.inputs[1:], strict=True))

    def copy(value: Any) -> Any:
        if value is opening.outputs[0]:
            return before.constant(0)
        if value is not None and value not in copies and (node := value.producer()) in inside:
            again = before.again(node, *map(copy, node.inputs))
            copies.update(zip(node.outputs, _typed(list(again), node.outputs), strict=True))
        return copies.get(value, value)

    for value in (value for node in body for value in node.outputs):
        for user, slot in value.uses():
            if user not in inside:
                user.replace_input_with(slot, copy(value))


def _nested(node: ir.Node) -> list[ir.Node]:
    bodies = (
        each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH
    )
    return [inner for body in bodies for inner in body.all_nodes()]
