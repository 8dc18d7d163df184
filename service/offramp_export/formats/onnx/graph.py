"""A graph apart from its weights, and the file in which they come together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx
import torch
from msgspec import Struct
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from offramp.transport import protobuf
from offramp_export.formats.onnx.sparse import parts_of
from offramp_export.refusal import Refusal

PROTOBUF_LIMIT = 2**31 - 2**24
"""The bytes of weights and graph that one file holds, with room for the framing."""

_PAGE = 2**16  # Aligned so, external data can be mapped on every system.
_SMALL = 1024  # Shape inference reads only tensors that lie in the graph's own file.


class Weight(Struct, frozen=True, array_like=True):
    source: str
    """The tensor's name in the model."""
    dtype: int
    shape: tuple[int, ...]
    part: str = ""
    """Of a sparse tensor, `indices` or `values`."""


@dataclass(frozen=True)
class Graph:
    model: onnx.ModelProto
    weights: Mapping[str, Weight]
    """The initializers that `model` lacks."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode((self.model.SerializeToString(), dict(self.weights)))

    @staticmethod
    def decode(data: bytes) -> Graph:
        model, weights = msgspec.msgpack.decode(data, type=tuple[bytes, dict[str, Weight]])
        return Graph(onnx.load_from_string(model), weights)

    @property
    def sources(self) -> set[str]:
        return {weight.source for weight in self.weights.values()}

    @property
    def opset(self) -> int:
        return int(next(entry.version for entry in self.model.opset_import if not entry.domain))

    def write(
        self, path: Path, beside: Path, tensors: Mapping[str, Tensor], labels: Mapping[str, str]
    ) -> None:
        """Save a complete model. The weights go from their own memory straight to the file.

        Protobuf would copy them three times. But a message is only its fields one after another,
        so the initializers can follow the rest of the graph, each with its bytes as last field.
        Past 2 GB they go to the file `beside`.
        """
        data = {name: _bytes_of(weight, tensors) for name, weight in self.weights.items()}
        graph = self.model.graph.SerializeToString()
        external = len(graph) + sum(map(len, data.values())) > PROTOBUF_LIMIT
        outside = {name: raw for name, raw in data.items() if external and len(raw) > _SMALL}
        places = _write_external(beside, outside) if outside else {}

        parts: protobuf.Parts = [graph]
        for name, weight in self.weights.items():
            header = onnx.TensorProto(name=name, data_type=weight.dtype, dims=weight.shape)
            fields: protobuf.Parts = []
            if name in places:
                header.data_location = onnx.TensorProto.EXTERNAL
                for key, value in places[name].items():
                    header.external_data.add(key=key, value=value)
            else:
                fields = protobuf.field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [data[name]])
            tensor = [header.SerializeToString(), *fields]
            parts += protobuf.field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, tensor)

        shell = onnx.ModelProto()
        shell.CopyFrom(self.model)
        shell.ClearField("graph")
        onnx.helper.set_model_props(shell, dict(labels))
        with path.open("wb") as file:
            file.write(shell.SerializeToString())
            file.writelines(protobuf.field(onnx.ModelProto.GRAPH_FIELD_NUMBER, parts))


def _bytes_of(weight: Weight, tensors: Mapping[str, Tensor]) -> memoryview:
    tensor = tensors.get(weight.source)
    if tensor is not None and weight.part:
        tensor = parts_of(tensor)[weight.part]
    if tensor is not None and tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    if tensor is None or (from_torch_dtype(tensor.dtype), tensor.shape) != (
        weight.dtype,
        weight.shape,
    ):
        raise Refusal(
            "conversion_failed",
            f"The graph needs {weight.source!r} with the shape {list(weight.shape)}, and the "
            "model has no such tensor.",
        )
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data


def _write_external(path: Path, data: Mapping[str, memoryview]) -> dict[str, dict[str, str]]:
    places = {}
    with path.open("wb") as file:
        for name, raw in data.items():
            file.write(bytes(-file.tell() % (_PAGE if len(raw) > _PAGE else 64)))
            places[name] = {
                "location": path.name,
                "offset": str(file.tell()),
                "length": str(len(raw)),
            }
            file.write(raw)
    return places
