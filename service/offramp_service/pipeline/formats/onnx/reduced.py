"""ONNX in float16 and in int8, made from the validated file with onnxruntime's tools.

The tools are imported where they are used: they configure logging and extend `sys.path`.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import numpy_helper

from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.formats.onnx.float32 import Onnx
from offramp_service.pipeline.formats.onnx.graph import PROTOBUF_LIMIT
from offramp_service.pipeline.formats.onnx.runtime import fold_constants, open_session
from offramp_service.pipeline.model.signature import Tensors
from offramp_service.pipeline.refusal import Refusal
from offramp_service.pipeline.validation.artifact import Runner
from offramp_service.pipeline.validation.compare import AverageTolerance
from offramp_service.pipeline.validation.overflow import Overflow

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Gather")
_INTEGER_PRODUCTS = {"MatMulInteger", "ConvInteger", "DynamicQuantizeLSTM", "MatMulNBits"}
_IN_FLOAT32, _IN_INT8 = 1, 4  # How MatMulNBits may compute: its `accuracy_level`.
_MASK = 1e4  # The converter clamps such a constant, and a cast would make it infinite.
_TIMED_SECONDS = 1.0
_TIMED_RUNS = range(3, 51)


class _Reduced(Format):
    stage = "convert"
    needs = Onnx.name

    @property
    def original(self) -> Path:
        return self.path.with_name(Onnx.file)

    def folded(self) -> Path:
        """The original with transposes and batch norms folded into the weights they act on."""
        path = self.conversion.journal.workspace.scratch / "folded.onnx"
        if not path.exists():
            fold_constants(self.original, path)
        return path

    def save(self, model: onnx.ModelProto, path: Path) -> None:
        external = sum(len(t.raw_data) for t in model.graph.initializer) > PROTOBUF_LIMIT
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")

    def load(self, path: Path) -> Runner:
        return open_session(path)

    def passed(self, entry: dict[str, Any], run: Runner) -> None:
        assert self.tolerance is not None
        runners = (run, open_session(self.original))
        ours, theirs = _latencies_ms(runners, self.conversion.reference.example.inputs)
        entry.update(
            tolerance=self.tolerance.share,
            relative_error=entry["tolerance_used"] * self.tolerance.share,
            latency_ms=ours,
            float32_latency_ms=theirs,
            float32_size=self.conversion.journal.details["formats"][Onnx.name]["size"],
        )


def _latencies_ms(runners: tuple[Runner, ...], inputs: Tensors) -> list[float]:
    """Medians over runs that alternate, so that a busy machine slows both alike."""
    times: list[list[float]] = [[] for _ in runners]
    deadline = time.perf_counter() + _TIMED_SECONDS
    for count in range(_TIMED_RUNS.stop):
        if count > _TIMED_RUNS.start and time.perf_counter() > deadline:
            break
        for run, seen in zip(runners, times, strict=True):
            start = time.perf_counter()
            run(inputs)
            seen.append(time.perf_counter() - start)
    return [1000 * statistics.median(seen[1:]) for seen in times]


class OnnxFloat16(_Reduced):
    name = "onnx-fp16"
    file = "model.fp16.onnx"
    tolerance = AverageTolerance(0.01)

    def routes(self) -> Mapping[str, Route]:
        return {"all": partial(self._convert, None), "products": partial(self._convert, _PRODUCTS)}

    def _convert(self, only: tuple[str, ...] | None, path: Path) -> None:
        from onnxruntime.transformers.float16 import DEFAULT_OP_BLOCK_LIST, convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        reference = self.conversion.reference
        with Overflow(products_only=only is not None):
            reference.run(reference.example.inputs)
        model = onnx.load(self.folded())
        blocked = {*DEFAULT_OP_BLOCK_LIST}
        if only:
            blocked |= {node.op_type for node in model.graph.node} - {*only}
        model = convert_float_to_float16(
            model,
            keep_io_types=True,
            op_block_list=sorted(blocked),
            node_block_list=_set_apart_positions(model.graph),
            disable_shape_infer=True,
        )
        OnnxModel(model).topological_sort()  # The converter appends its casts at the end.
        self.save(model, path)


def _set_apart_positions(graph: onnx.GraphProto) -> list[str]:
    """The nodes that compute on sizes alone, as for a resize. float16 would pick other pixels.

    The converter puts casts around every value whose type is listed, so theirs are removed.
    """
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return []  # A subgraph may read any value.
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
    kept = [v for v in graph.value_info if v.name not in positions or v.name in read_elsewhere]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    return nodes


class OnnxInt8(_Reduced):
    name = "onnx-int8"
    file = "model.int8.onnx"
    tolerance = AverageTolerance(0.1)

    def routes(self) -> Mapping[str, Route]:
        return {
            "dynamic": partial(self._dynamic, ["MatMul", "Gather", "LSTM", "Conv"]),
            "dynamic-matmul": partial(self._dynamic, ["MatMul"]),
            "blocks": partial(self._in_blocks, _IN_INT8),
            "weights-only": partial(self._in_blocks, _IN_FLOAT32),
        }

    def _dynamic(self, operators: list[str], path: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_dynamic

        draft = self.folded().with_name("quantized.onnx")
        Path(f"{draft}.data").unlink(missing_ok=True)
        quantize_dynamic(
            self.folded(),
            draft,
            op_types_to_quantize=operators,
            per_channel=True,
            reduce_range=True,  # With all 8 bits, sums saturate on an x86 CPU without VNNI.
            weight_type=QuantType.QInt8,
            use_external_data_format=True,
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        self.save(onnx.load(draft), path)

    def _in_blocks(self, level: int, path: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(
            str(self.folded()), bits=8, block_size=32, is_symmetric=True, accuracy_level=level
        )
        quantizer.model.replace_gemm_with_matmul()
        quantizer.process()
        self.save(quantizer.model.model, path)

    def save(self, model: onnx.ModelProto, path: Path) -> None:
        if not any(node.op_type in _INTEGER_PRODUCTS for node in model.graph.node):
            raise Refusal(
                "conversion_failed",
                "The graph has no product with a float32 weight that this route quantizes.",
            )
        super().save(model, path)
