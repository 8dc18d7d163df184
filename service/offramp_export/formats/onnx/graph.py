"""A graph apart from its weights, and the file in which they come together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import onnx
import torch
from msgspec import Struct
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from offramp_export.cache.digest import bytes_of
from offramp_export.formats.onnx import protobuf
from offramp_export.formats.onnx.sparse import parts_of
from offramp_export.formats.onnx.stored import StoredWeights
from offramp_export.internals.widened import as_held
from offramp_export.manifest import Port, Ports
from offramp_export.model.tensors import PROTOBUF_LIMIT
from offramp_export.refusal import Refusal
from offramp_export.workspace import stand_in

_PAGE = 2**16  # Aligned so, external data can be mapped on every system.
_FLOAT = onnx.TensorProto.FLOAT
_SMALL = 1024  # Shape inference reads only tensors that lie in the graph's own file.


class Weight(Struct, frozen=True, array_like=True):
    source: str
    """The tensor's name in the model."""
    dtype: int
    shape: tuple[int, ...]
    part: str = ""
    """Of a sparse tensor, `indices` or `values`."""


class Beside(NamedTuple):
    """Where the weights go that a graph's own file cannot hold."""

    own: Path
    alias: Path
    """The name by which the graph knows `stored`, if that has nearly all of them."""
    stored: Path | None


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

    @property
    def ports(self) -> Ports:
        return Ports(
            *(list(map(_port, side)) for side in (self.model.graph.input, self.model.graph.output))
        )

    def write(
        self, path: Path, beside: Beside, tensors: Mapping[str, Tensor], labels: Mapping[str, str]
    ) -> None:
        """Save a complete model. The weights go from their own memory straight to the file.

        Protobuf would copy them three times. But a message is only its fields one after another,
        so the initializers can follow the rest of the graph, each with its bytes as last field.
        """
        graph = self.model.graph.SerializeToString()
        room = PROTOBUF_LIMIT - len(graph)
        bound = {name: _tensor_of(weight, tensors) for name, weight in self.weights.items()}
        casts, places = onnx.GraphProto(), dict[str, _Place]()
        if sum(tensor.nbytes for tensor in bound.values()) > room:
            bound = dict(_as_held(bound, casts))
            places = _put_outside({n: bytes_of(t) for n, t in bound.items()}, beside, room)

        # With the casts first, onnxruntime runs each just before the node that needs it.
        parts: protobuf.Parts = [casts.SerializeToString(), graph]
        for name, tensor in bound.items():
            dtype = from_torch_dtype(tensor.dtype)
            header = onnx.TensorProto(name=name, data_type=dtype, dims=tensor.shape)
            fields: protobuf.Parts = []
            if name in places:
                header.data_location = onnx.TensorProto.EXTERNAL
                for key, value in places[name]._asdict().items():
                    header.external_data.add(key=key, value=str(value))
            else:
                fields = protobuf.field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [bytes_of(tensor)])
            initializer = [header.SerializeToString(), *fields]
            parts += protobuf.field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

        shell = onnx.ModelProto()
        shell.CopyFrom(self.model)
        shell.ClearField("graph")
        onnx.helper.set_model_props(shell, dict(labels))
        with path.open("wb") as file:
            file.write(shell.SerializeToString())
            file.writelines(protobuf.field(onnx.ModelProto.GRAPH_FIELD_NUMBER, parts))


def _port(value: onnx.ValueInfoProto) -> Port:
    kind = value.type.tensor_type
    shape = [
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in kind.shape.dim
    ]
    return Port(value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, shape)


class _Place(NamedTuple):
    location: str
    offset: int
    length: int


def _tensor_of(weight: Weight, tensors: Mapping[str, Tensor]) -> Tensor:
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
    return tensor


def _as_held(bound: Mapping[str, Tensor], casts: onnx.GraphProto) -> Iterator[tuple[str, Tensor]]:
    """Each weight in the dtype that it was trained in, and a node in `casts` that widens it."""
    for name, tensor in bound.items():
        if (held := as_held(tensor)).dtype == tensor.dtype:
            yield name, held
        else:
            narrow = f"{name}.bfloat16"
            casts.node.append(onnx.helper.make_node("Cast", [narrow], [name], narrow, to=_FLOAT))
            yield narrow, held


def _put_outside(data: Mapping[str, memoryview], beside: Beside, room: int) -> dict[str, _Place]:
    """In one file, since that is all that some runtimes fetch. What it lacks must fit `room`."""
    large = {name: raw for name, raw in data.items() if len(raw) > _SMALL}
    if not large:
        return {}
    if beside.stored:
        stored = StoredWeights(beside.stored)
        found = {name: at for name, raw in large.items() if (at := stored.position(raw))}
        if found and sum(len(data[name]) for name in large.keys() - found.keys()) <= max(room, 0):
            stand_in(beside.alias, beside.stored)
            return {
                name: _Place(beside.alias.name, at, len(data[name])) for name, at in found.items()
            }
    places = {}
    with beside.own.open("wb") as file:
        for name, raw in large.items():
            file.write(bytes(-file.tell() % (_PAGE if len(raw) > _PAGE else 64)))
            places[name] = _Place(beside.own.name, file.tell(), len(raw))
            file.write(raw)
    return places
