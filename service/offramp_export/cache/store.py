"""A graph as a run keeps it between jobs: `KEY.graph` without weights, and `KEY.json`."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from msgspec import Struct
from torch import nn

from offramp_export.cache.digest import bytes_of
from offramp_export.cache.key import FoundAxes
from offramp_export.cache.proved import Proved
from offramp_export.journal import Journal
from offramp_export.model.prepare import named_tensors
from offramp_export.workspace import graph_files

FORMAT_VERSION = 2


class History(Struct, frozen=True):
    """What the job that converted the graph found out."""

    route: str
    rejected_routes: list[dict[str, str]] = []
    constants: dict[str, str] = {}
    """The digests of the model's tensors that the graph may hold by value, and not as inputs."""
    axes: FoundAxes | None = None
    proved: Proved | None = None
    latency_ms: float | None = None
    lengths: list[int] = []
    """For a graph that generates, the lengths at which its assumptions end."""
    refusal: str = ""
    """If there is no graph, why none can be made."""


class _Record(Struct, frozen=True):
    format: int
    sha256: str
    history: History


def store(journal: Journal, key: str, graph: bytes, history: History) -> None:
    graph_file, record_file = (journal.workspace.new_graph / name for name in graph_files(key))
    graph_file.write_bytes(graph)
    record = _Record(FORMAT_VERSION, hashlib.sha256(graph).hexdigest(), history)
    record_file.write_bytes(msgspec.json.encode(record))
    journal.graph_keys.append(key)


def load(journal: Journal, key: str, module: nn.Module) -> tuple[bytes, History] | None:
    """A graph that is missing, damaged or of another version only costs a conversion."""
    graph_file, record_file = (journal.workspace.graphs / name for name in graph_files(key))
    try:
        record = msgspec.json.decode(record_file.read_bytes(), type=_Record)
        graph = graph_file.read_bytes()
    except (OSError, msgspec.DecodeError):
        return None
    if (record.format, record.sha256) != (FORMAT_VERSION, hashlib.sha256(graph).hexdigest()):
        return None
    if (held := record.history.constants) != _digests(module, held):
        journal.log("The run's graph holds tensors by value that have changed.")
        return None
    return graph, record.history


def held_by_value(
    sources: Iterable[str], module: nn.Module, among: Collection[str] | None
) -> dict[str, str]:
    """Digests of all tensors but the `sources` that are bound. A stale one may pass every probe."""
    tensors = named_tensors(module)
    bound = {id(tensors[source]) for source in sources}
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
