"""A graph as a run keeps it between jobs: `KEY.onnx` without weights, and `KEY.json`."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx
import torch
from google.protobuf.message import DecodeError
from msgspec import Struct, field
from torch import nn

from offramp_service.pipeline.formats.onnx.graph import Graph, Weight
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.prepare import named_tensors
from offramp_service.pipeline.reuse.digest import bytes_of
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
    lengths: list[int] = []
    """For a graph that generates, the lengths at which its assumptions end."""


class _Record(Struct, frozen=True):
    format: int
    weights: dict[str, Weight]
    history: History


def store(folder: Path, key: str, graph: Graph, history: History) -> None:
    (folder / f"{key}.onnx").write_bytes(graph.model.SerializeToString())
    record = _Record(FORMAT_VERSION, dict(graph.weights), history)
    (folder / f"{key}.json").write_bytes(msgspec.json.encode(record))


def load(journal: Journal, key: str, module: nn.Module) -> tuple[Graph, History] | None:
    """A graph that is missing, damaged or of another version only costs a conversion."""
    folder = journal.workspace.graphs
    try:
        record = msgspec.json.decode((folder / f"{key}.json").read_bytes(), type=_Record)
        model = onnx.load_from_string((folder / f"{key}.onnx").read_bytes())
    except (OSError, msgspec.DecodeError, DecodeError):
        return None
    if record.format != FORMAT_VERSION:
        return None
    if (held := record.history.constants) != _digests(module, held):
        journal.log("The run's graph holds tensors by value that have changed.")
        return None
    return Graph(model, record.weights), record.history


def held_by_value(
    graphs: Iterable[Graph], module: nn.Module, among: Collection[str] | None
) -> dict[str, str]:
    """Digests of the tensors that no graph binds. A stale one could pass every probe."""
    tensors = named_tensors(module)
    bound = {id(tensors[weight.source]) for graph in graphs for weight in graph.weights.values()}
    unbound = [
        name
        for name, tensor in tensors.items()
        if id(tensor) not in bound and (among is None or name in among)
        if tensor.layout == torch.strided and not name.endswith("num_batches_tracked")
    ]
    return _digests(module, unbound)


def _digests(module: nn.Module, names: Iterable[str]) -> dict[str, str]:
    tensors = named_tensors(module)
    return {n: hashlib.sha256(bytes_of(tensors[n])).hexdigest() for n in names if n in tensors}


def found_axes(folder: Path) -> Iterator[FoundAxes]:
    """Of the run's graphs whose axes the worker found itself."""
    for path in sorted(folder.glob("*.json")):
        with suppress(msgspec.DecodeError):
            if axes := msgspec.json.decode(path.read_bytes(), type=_Record).history.axes:
                yield axes
