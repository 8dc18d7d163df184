"""Adding nodes to a converted graph, whichever exporter made it and whatever its opset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir


class Nodes(list[ir.Node]):
    """New nodes, in order. Their values get names when the graph is finished."""

    def add(
        self, operator: str, *inputs: ir.Value | None, name: str | None = None, **attributes: Any
    ) -> ir.Value:
        self.append(ir.node(operator, inputs, attributes, name=name))
        return self[-1].outputs[0]

    def several(
        self,
        count: int,
        operator: str,
        inputs: Sequence[ir.Value | None],
        domain: str = "",
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """A node with this many outputs."""
        self.append(ir.node(operator, inputs, attributes, domain=domain, num_outputs=count))
        return self[-1].outputs

    def constant(self, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        return self.add("Constant", value=ir.tensor(value, dtype=dtype))

    def cast(self, value: ir.Value | None, dtype: ir.DataType | None) -> ir.Value:
        return self.add("Cast", value, to=dtype)

    def again(
        self, node: ir.Node, *first: ir.Value | None, operator: str = ""
    ) -> Sequence[ir.Value]:
        """A copy of a node, with other values as its first inputs."""
        inputs = [*first, *node.inputs[len(first) :]]
        attributes = list(node.attributes.values())
        self.append(
            ir.Node("", operator or node.op_type, inputs, attributes, num_outputs=len(node.outputs))
        )
        return self[-1].outputs

    def as_graph(self, outputs: Iterable[ir.Value], inputs: Sequence[ir.Value] = ()) -> ir.Graph:
        """The body of an `If` or a `Loop`."""
        results = [typed_like(self.add("Identity", value), value) for value in outputs]
        return ir.Graph(inputs, results, nodes=self, name="body")

    def replace(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Put these nodes in the place of one, whose outputs `results` stand for."""
        assert node.graph is not None
        for old, new in zip(node.outputs, results, strict=True):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        node.prepend(self)
        node.graph.remove(node, safe=True)


def typed_like(value: ir.Value, other: ir.Value) -> ir.Value:
    value.type = other.type
    return value


def constant_of(value: ir.Value | None) -> Any:
    """Its elements as Python numbers, or None if they are known only when the graph runs."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()
