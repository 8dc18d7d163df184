"""A graph as a run keeps it between jobs: `KEY.onnx` without weights, and `KEY.json`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx
from google.protobuf.message import DecodeError
from msgspec import Struct, field

from offramp_service.pipeline.formats.onnx.graph import Graph, Weight
from offramp_service.pipeline.reuse.key import FoundAxes
from offramp_service.pipeline.validation.sizes import Boundary

FORMAT_VERSION = 1


class History(Struct, frozen=True):
    """What the job that converted the graph found out."""

    route: str
    rejected_routes: list[dict[str, str]]
    boundaries: list[Boundary] = field(name="edges")
    constants: dict[str, str] = {}
    """The digests of the model's tensors that the graph may hold by value, and not as inputs."""
    axes: FoundAxes | None = None
    caveats: list[str] = []


class _Record(Struct, frozen=True):
    format: int
    weights: dict[str, Weight]
    history: History


def store(folder: Path, key: str, graph: Graph, history: History) -> None:
    (folder / f"{key}.onnx").write_bytes(graph.model.SerializeToString())
    record = _Record(FORMAT_VERSION, dict(graph.weights), history)
    (folder / f"{key}.json").write_bytes(msgspec.json.encode(record))


def load(folder: Path, key: str) -> tuple[Graph, History] | None:
    """A graph that is missing, damaged or of another version only costs a conversion."""
    try:
        record = msgspec.json.decode((folder / f"{key}.json").read_bytes(), type=_Record)
        model = onnx.load_from_string((folder / f"{key}.onnx").read_bytes())
    except (OSError, msgspec.DecodeError, DecodeError):
        return None
    if record.format != FORMAT_VERSION:
        return None
    return Graph(model, record.weights), record.history


def found_axes(folder: Path) -> Iterator[FoundAxes]:
    """Of the run's graphs whose axes the worker found itself."""
    for path in sorted(folder.glob("*.json")):
        with suppress(msgspec.DecodeError):
            if axes := msgspec.json.decode(path.read_bytes(), type=_Record).history.axes:
                yield axes
