"""A decoder's graph with onnxruntime's fused kernels for attention, norms and rotary embeddings.

Each call of Transformers' attention interface is marked while the model is exported. Without its
marks the graph is the plain one, and here each mark becomes a `GroupQueryAttention`.

That kernel is fast only when it applies its own causal mask. So at each step the graph compares the
model's mask with that one, and passes it to the kernel if padding or a window makes them differ.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter.ort_fusions.rms_normalization import fuse_rms_normalization
from onnxscript.rewriter.ort_fusions.skip_normalization import fuse_skip_rms_normalization
from torch import Tensor

from offramp_export.formats.generate.heads import MICROSOFT, side_by_side
from offramp_export.formats.onnx.building import Nodes
from offramp_export.trace import markers

_MARK = "Attended"
_FLOAT, _BOOL, _INT32 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT32
_HEAD_MULTIPLE = 8

Values = Sequence[Any]


@contextmanager
def marking_attention() -> Iterator[None]:
    """Only the library's own. Anybody else's may differ from the kernel where no trial looks."""
    import transformers
    from transformers import AttentionInterface

    choose, library = AttentionInterface.get_interface, Path(transformers.__file__).parent

    def marked(*choice: Any) -> Callable[..., Any]:
        function = choose(*choice)
        code = getattr(function, "__code__", None)
        is_own = code is not None and Path(code.co_filename).is_relative_to(library)
        return functools.partial(_attend, function) if is_own else function

    with mock.patch.object(AttentionInterface, "get_interface", marked):
        yield


def _attend(function: Callable[..., Any], module: Any, *tensors: Tensor, **given: Any) -> Any:
    output, *rest = function(module, *tensors, **given)
    tensors = (*tensors, given.get("attention_mask"))[:4]  # type: ignore[assignment]
    is_standard = len(tensors) == 4 and given.get("position_bias") is None
    if is_standard and all(isinstance(each, Tensor) and each.dim() == 4 for each in tensors):
        sinks = [] if given.get("s_aux") is None else [given["s_aux"]]
        numbers = given.get("scaling") or 0.0, given.get("softcap") or 0.0
        output = markers.attended(output, [*tensors, *sinks], *numbers)
    return output, *rest


def unmark(model: ir.Model) -> None:
    for mark in _marks(model):
        mark.outputs[0].replace_all_uses_with(mark.inputs[0], replace_graph_outputs=True)
        model.graph.remove(mark, safe=True)
    RemoveUnusedNodesPass()(model)


def fused(marked: ir.Model, count: int) -> ir.Model | None:
    """None unless the kernel can take over all that `count` of the cache's keys and values.

    The cache may then be a buffer with room to spare, which the kernel fills in place.
    """
    model = marked.clone()
    graph, marks = model.graph, _marks(model)
    if not marks or not all(map(_fits, marks)):
        return None
    step = _Step(graph)
    for mark in marks:
        step.attend(mark)
    RemoveUnusedNodesPass()(model)
    if len(step.pasts) != count or not all(map(step.resize, step.pasts)):
        return None
    model.opset_imports[MICROSOFT] = 1
    fuse_rms_normalization(model)
    fuse_skip_rms_normalization(model)
    RemoveUnusedNodesPass()(model)
    graph.sort()
    # Each graph has named its new values by itself, so a branch's may hide an outer one.
    inner = (value for body in graph.subgraphs() for value in body.inputs)
    for number, value in enumerate(
        [*inner, *(v for node in graph.all_nodes() for v in node.outputs)]
    ):
        value.name = f"value_{number}"
    return model


def _marks(model: ir.Model) -> list[Any]:
    return [node for node in model.graph if node.op_type == _MARK]


def _fits(mark: Any) -> bool:
    """Whether it attends to a past that is an input, and to what this step adds to that."""
    query, key, value = mark.inputs[1:4]
    for each in (key, value):
        join = each.producer()
        if not (each.is_graph_output() and join.op_type == "Concat" and len(join.inputs) == 2):
            return False
        if (
            not join.inputs[0].is_graph_input()
            or [n.op_type for n in each.consumers()].count(_MARK) > 1
        ):
            return False
    sizes = {each.shape[3] if each.shape else None for each in (query, key, value)}
    size = sizes.pop()
    return (
        not sizes and isinstance(size, int) and size % _HEAD_MULTIPLE == 0 and key.dtype == _FLOAT
    )


class _Step:
    """What the layers share. The sizes come from the masks, since the cache's own may be larger."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._nodes, self.pasts = graph, (nodes := Nodes()), list[Any]()
        tokens, mask = graph.inputs[:2]
        batch, length, total = (
            nodes.add("Shape", value, start=axis, end=axis + 1)
            for value, axis in ((tokens, 0), (tokens, 1), (mask, 1))
        )
        one = nodes.constant([1])
        self._past = nodes.add("Sub", total, length)
        self._last = nodes.cast(nodes.add("Expand", nodes.add("Sub", total, one), batch), _INT32)
        self._total = nodes.cast(end := nodes.add("Squeeze", total), _INT32)
        start, zero, unit = nodes.add("Squeeze", self._past), nodes.constant(0), nodes.constant(1)
        rows = nodes.add("Unsqueeze", nodes.add("Range", start, end, unit), one)
        self._causal = nodes.add("LessOrEqual", nodes.add("Range", zero, end, unit), rows)
        # The kernel refuses a batch that adds several tokens to a past.
        spare = (nodes.add("Sub", each, one) for each in (batch, length))
        self._is_whole = nodes.add("Not", nodes.cast(nodes.add("Min", self._past, *spare), _BOOL))
        graph.extend(nodes)
        self._masks = functools.cache(self._examine)

    def _examine(self, mask: Any) -> tuple[ir.Value, ir.Value]:
        """The mask as a bias, and whether the kernel gives the same without that."""
        nodes = Nodes()
        shown, hidden = (nodes.constant(n, _FLOAT) for n in (0, torch.finfo().min))
        bias = nodes.add("Where", mask, shown, hidden) if mask.dtype == _BOOL else mask
        same = nodes.add("Equal", bias, nodes.add("Where", self._causal, shown, hidden))
        is_causal = nodes.cast(nodes.add("ReduceMin", nodes.cast(same, _INT32), keepdims=0), _BOOL)
        is_usual = nodes.add("And", is_causal, self._is_whole)
        self._graph.extend(nodes)
        return bias, is_usual

    def attend(self, mark: Any) -> None:
        _, query, key, value, mask, *sinks = mark.inputs
        pasts, added = zip(key.producer().inputs, value.producer().inputs, strict=True)
        nodes, (bias, is_usual) = Nodes(), self._masks(mask)
        flat = [side_by_side(nodes, each) for each in (query, *added)]
        settings = {name: each.value for name, each in mark.attributes.items()}
        settings |= {"num_heads": query.shape[1], "kv_num_heads": key.shape[1]}

        def kernel(nodes: Nodes, *batched: Any) -> Values:
            """Takes the queries, keys and values, both pasts, the last positions, and any bias."""
            given = [*batched[:6], self._total, None, None, None, *(batched[6:] or [None]), *sinks]
            while given[-1] is None:  # An older runtime knows fewer inputs.
                given.pop()
            return nodes.several(3, "GroupQueryAttention", given, domain=MICROSOFT, **settings)

        batched = [*flat, *pasts, self._last]
        masked = functools.partial(
            _either,
            condition=self._is_whole,
            then=lambda nodes: kernel(nodes, *batched, bias),
            otherwise=lambda nodes: _by_row(nodes, kernel, [*batched, bias]),
        )
        output, *present = _either(nodes, is_usual, lambda nodes: kernel(nodes, *batched), masked)
        for old, new in zip((key, value), present, strict=True):
            new.type, new.shape = old.type, old.shape
            self._graph.outputs[self._graph.outputs.index(old)] = new
        _replace_by_flat(mark, nodes, output)
        self.pasts += pasts

    def resize(self, past: Any) -> bool:
        """Make all that reads a past's shape see the part in use. False if more of it is read."""
        for node in (each for each in past.consumers() if each.graph is self._graph):
            if node.op_type != "Shape":
                return False
            nodes, axes = Nodes(), range(4)
            is_length = nodes.constant([axis == 2 for axis in axes], _BOOL)
            shape = nodes.add("Where", is_length, self._past, nodes.add("Shape", past))
            wanted = axes[node.attributes.get_int("start") : node.attributes.get_int("end")]
            nodes.replace(node, [nodes.add("Gather", shape, nodes.constant(list(wanted)))])
        return True


def _either(
    nodes: Nodes,
    condition: ir.Value,
    then: Callable[[Nodes], Values],
    otherwise: Callable[[Nodes], Values],
) -> Values:
    first, second = Nodes(), Nodes()
    bodies = _body(first, then(first)), _body(second, otherwise(second))
    return nodes.several(3, "If", [condition], then_branch=bodies[0], else_branch=bodies[1])


def _by_row(nodes: Nodes, kernel: Callable[..., Values], batched: Values) -> Values:
    second_axis, inner = nodes.constant([1]), Nodes()
    batches_of_one = [nodes.add("Unsqueeze", each, second_axis) for each in batched]
    row = [ir.Value() for _ in batched]
    body = _body(inner, kernel(inner, *row), row)
    stacked = nodes.several(3, "Scan", batches_of_one, body=body, num_scan_inputs=len(row))
    return [nodes.add("Squeeze", each, second_axis) for each in stacked]


def _body(nodes: Nodes, outputs: Values, inputs: Values = ()) -> ir.Graph:
    """Its last nodes write straight to the outputs. An `Identity` would copy the cache."""
    for each in outputs:
        each.dtype = _FLOAT
    return ir.Graph(inputs, outputs, nodes=nodes, name="body")


def _replace_by_flat(mark: Any, nodes: Nodes, flat: ir.Value) -> None:
    """The mark's output has an axis for the heads, which most models join again at once."""
    shape = mark.outputs[0].shape
    flat.dtype, flat.shape = _FLOAT, ir.Shape([*shape[:2], shape[2] * shape[3]])
    for user in mark.outputs[0].consumers():
        joined = user.outputs[0]
        if user.op_type == "Reshape" and joined.shape == flat.shape:
            joined.replace_all_uses_with(flat)
    nodes.replace(mark, [nodes.add("Reshape", flat, nodes.constant([0, 0, *shape[2:]]))])
