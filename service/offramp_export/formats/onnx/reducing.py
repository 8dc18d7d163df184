"""Makes graphs of reduced precision from a validated one, with onnxruntime's tools.

The tools are imported where they are used: they configure logging and extend `sys.path`.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from offramp_export.formats.onnx import tied
from offramp_export.formats.onnx.oldest import without_defaults
from offramp_export.model.tensors import PROTOBUF_LIMIT
from offramp_export.refusal import Refusal
from offramp_export.runtimes.onnxruntime import fold_constants

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather")
_INTEGER_PRODUCTS = {
    "MatMulInteger",
    "ConvInteger",
    "DynamicQuantizeLSTM",
    "MatMulNBits",
    "QuantizeLinear",
}
_IN_FLOAT32, _IN_INT8 = 1, 4  # How MatMulNBits may compute: its `accuracy_level`.
_MASK = 1e4  # The converter clamps such a constant, and a cast would make it infinite.
_SEVEN_BITS = {"per_channel": True, "reduce_range": True}
"""With all 8 bits of a weight, sums saturate on an x86 CPU without VNNI."""


class Original:
    """A float32 graph's file, and a folder for drafts."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self._path = path
        self._draft = scratch / f"quantized.{path.name}"

    @cached_property
    def _folded(self) -> Path:
        """With transposes and batch norms folded into the weights that they act on."""
        fold_constants(self._path, folded := self._draft.with_name(f"folded.{self._path.name}"))
        if tied.part((model := ir.load(folded)).graph):
            folded = folded.with_name(f"parted.{self._path.name}")
            ir.save(model, folded, external_data=f"{folded.name}.data")
        return folded

    @cached_property
    def _ties(self) -> list[tied.Tie]:
        return list(tied.find(ir.load(self._folded).graph))

    def reduced(self, how: Reduction) -> onnx.ModelProto:
        return without_defaults(tied.restore(how(self), self._ties))

    def in_float16(self, *, products_only: bool) -> onnx.ModelProto:
        from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        model: onnx.ModelProto = onnx.load(self._folded)
        blocked, bodies = {*DEFAULT_OP_BLOCK_LIST, "If", "Loop"}, _take_bodies(model.graph)
        positions = _set_apart_positions(model.graph)
        if products_only:
            blocked |= {node.op_type for node in model.graph.node} - {*_PRODUCTS}
            _set_apart_all_but_products(model.graph)
        model = convert_float_to_float16(
            model,
            keep_io_types=True,
            op_block_list=sorted(blocked),
            node_block_list=positions,
            disable_shape_infer=True,
        )
        OnnxModel(model).topological_sort()  # The converter appends its casts at the end.
        _put_back(bodies, model.graph)
        return model

    def dynamic(self, operators: list[str]) -> onnx.ModelProto:
        from onnxruntime.quantization import quantize_dynamic

        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        return self._quantized(
            quantize_dynamic, op_types_to_quantize=operators, extra_options=extra
        )

    def static(self, feeds: Sequence[Mapping[str, Any]]) -> onnx.ModelProto:
        """The activations get the ranges that they have on `feeds`."""
        from onnxruntime.quantization import QuantType, quantize_static

        reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
        return self._quantized(
            quantize_static, calibration_data_reader=reader, activation_type=QuantType.QUInt8
        )

    def in_blocks(self, level: int, bits: int = 8) -> onnx.ModelProto:
        """A weight that is also an embedding keeps 8 bits, since fewer would spoil every token."""
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        model, tables = onnx.load(self._folded), {tie.weight for tie in self._ties}
        for width in sorted({bits, 8} if tables else {bits}):
            quantizer = MatMulNBitsQuantizer(
                model, bits=width, block_size=32, is_symmetric=True, accuracy_level=level
            )
            quantizer.model.replace_gemm_with_matmul()
            tied_nodes = {node.name for node in model.graph.node if tables.intersection(node.input)}
            quantizer.nodes_to_exclude = tied_nodes if width < 8 else set()
            quantizer.process()
            model = quantizer.model.model
        return _with_integer_products(model)

    def _quantized(self, quantize: Callable[..., None], **options: Any) -> onnx.ModelProto:
        from onnxruntime.quantization import QuantType

        Path(f"{self._draft}.data").unlink(missing_ok=True)
        options |= {"weight_type": QuantType.QInt8, "use_external_data_format": True}
        options["nodes_to_exclude"] = [tie.lookup for tie in self._ties]
        quantize(self._folded, self._draft, **_SEVEN_BITS, **options)
        return _with_integer_products(onnx.load(self._draft))


Reduction = Callable[[Original], onnx.ModelProto]

TO_FLOAT16: dict[str, Reduction] = {
    "all": partial(Original.in_float16, products_only=False),
    "products": partial(Original.in_float16, products_only=True),
}
TO_INT8: dict[str, Reduction] = {
    "dynamic": partial(Original.dynamic, operators=["MatMul", "Gather", "LSTM", "Conv"]),
    "dynamic-matmul": partial(Original.dynamic, operators=["MatMul"]),
    "blocks": partial(Original.in_blocks, level=_IN_INT8),
    "weights-only": partial(Original.in_blocks, level=_IN_FLOAT32),
}
TO_INT4: dict[str, Reduction] = {
    "blocks": partial(Original.in_blocks, level=_IN_INT8, bits=4),
    "weights-only": partial(Original.in_blocks, level=_IN_FLOAT32, bits=4),
}


def save(model: onnx.ModelProto, path: Path, data: Path, labels: Mapping[str, str]) -> None:
    """Past 2 GB, the weights go to `data`."""
    onnx.helper.set_model_props(model, dict(labels))
    external = sum(len(t.raw_data) for t in model.graph.initializer) > PROTOBUF_LIMIT
    onnx.save(model, path, save_as_external_data=external, location=data.name)


def _with_integer_products(model: onnx.ModelProto) -> onnx.ModelProto:
    if not any(node.op_type in _INTEGER_PRODUCTS for node in model.graph.node):
        raise Refusal(
            "conversion_failed",
            "The graph has no product with a float32 weight that this route quantizes.",
        )
    return model


def _set_apart_positions(graph: onnx.GraphProto) -> list[str]:
    """The nodes that compute on sizes alone, as for a resize. float16 would pick other pixels."""
    plain = {  # Numbers and vectors. Anything larger is a weight.
        tensor.name
        for tensor in graph.initializer
        if math.prod(tensor.dims) == max(tensor.dims, default=1)
        and (abs(numpy_helper.to_array(tensor)) < _MASK).all()
    }
    nodes, positions, read_elsewhere = [], set[str](), {value.name for value in graph.output}
    for node in graph.node:
        if node.op_type == "Shape":
            plain.update(node.output)
        elif node.input and plain.issuperset(node.input):
            nodes.append(node.name)
            plain.update(node.output)
            positions.update(node.output)
        else:
            read_elsewhere.update(node.input)
    _unlist(graph, positions - read_elsewhere)
    return nodes


def _set_apart_all_but_products(graph: onnx.GraphProto) -> None:
    """Or a square in a norm would be cast to float16 between two nodes that stay in float32."""
    products = [node for node in graph.node if node.op_type in _PRODUCTS]
    touched = {name for node in products for name in (*node.input, *node.output)}
    _unlist(graph, {value.name for value in graph.value_info} - touched)


Bodies = dict[str, tuple[list[onnx.AttributeProto], list[str]]]
"""By the name of a loop or a branch: its attributes, and the outer values that they read."""


def _take_bodies(graph: onnx.GraphProto) -> Bodies:
    """They stay in float32. What they read becomes inputs, which the converter casts."""
    bodies: Bodies = {}
    outer = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    outer |= {name for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type in ("If", "Loop"):
            read = sorted({name for each in _inside(node) for name in each.input} & outer - {""})
            bodies[node.name] = list(map(copy.deepcopy, node.attribute)), read
            node.input.extend(read)
            del node.attribute[:]
    return bodies


def _put_back(bodies: Bodies, graph: onnx.GraphProto) -> None:
    for node in (each for each in graph.node if each.name in bodies):
        attributes, read = bodies[node.name]
        own = len(node.input) - len(read)
        names = dict(zip(read, node.input[own:], strict=True))
        del node.input[own:]
        node.attribute.extend(attributes)
        for each in _inside(node):
            each.input[:] = [names.get(name, name) for name in each.input]


def _inside(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    own = [inner for attribute in node.attribute for inner in attribute.g.node]
    return [*own, *(deeper for inner in own for deeper in _inside(inner))]


def _unlist(graph: onnx.GraphProto, names: set[str]) -> None:
    """The converter puts casts around every value whose type is listed."""
    kept = [value for value in graph.value_info if value.name not in names]
    del graph.value_info[:]
    graph.value_info.extend(kept)
