"""The oldest onnxruntime that runs a graph, by its IR version, its opset and its operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

_BY_IR_VERSION = {9: 15, 10: 18, 11: 22, 12: 23, 13: 24}
_BY_OPSET = {18: 14, 19: 15, 20: 17, 21: 20, 22: 21, 23: 23, 24: 24}
_OLDEST = 13
"""These are minor versions of onnxruntime 1."""


def oldest_runtime(models: Iterable[onnx.ModelProto]) -> str:
    return f"1.{max(minor for model in models for minor in _needs(model))}"


def without_defaults(model: onnx.ModelProto) -> onnx.ModelProto:
    """onnxruntime's tools spell out each attribute, and an older one refuses any that it lacks."""
    for node in (each for each in _nodes(model.graph) if each.domain):
        if node.op_type == "MatMulNBits":
            continue  # An older one has no defaults for it.
        defaults = _defaults().get((node.domain, node.op_type), {})
        for each in list(node.attribute):
            if defaults.get(each.name) == each.SerializeToString():
                node.attribute.remove(each)
    return model


@cache
def _defaults() -> dict[tuple[str, str], dict[str, bytes]]:
    return {
        (schema.domain, schema.name): {n: a._default_value for n, a in schema.attributes.items()}
        for schema in get_all_operator_schema()
    }


def _needs(model: onnx.ModelProto) -> Iterator[int]:
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    yield _OLDEST
    yield from (minor for version, minor in _BY_IR_VERSION.items() if version <= model.ir_version)
    yield from (minor for version, minor in _BY_OPSET.items() if version <= opset)
    for node in _nodes(model.graph):
        if node.op_type == "GroupQueryAttention":
            yield 23 if len(node.input) > 11 else 22  # For sinks, and for a bias.
        elif node.op_type == "MatMulNBits":
            yield 23 if any(each.name == "bits" and each.i == 8 for each in node.attribute) else 17
        elif node.op_type == "ConvInteger":
            yield 24  # For signed weights.


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
