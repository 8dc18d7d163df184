"""A graph as a run keeps it between jobs: `KEY.graph` without weights, and `KEY.json`."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from msgspec import Struct
from torch import nn

from offramp_export.cache.digest import bytes_of
from offramp_export.cache.key import FoundAxes
from offramp_export.cache.proved import Proved
from offramp_export.manifest import RejectedRoute
from offramp_export.model.tensors import named_tensors
from offramp_export.progress import log
from offramp_export.workspace import graph_files


class History(Struct, frozen=True):
    """What the job that converted the graph found out."""

    route: str
    rejected_routes: list[RejectedRoute] = []
    constants: dict[str, str] = {}
    """The digests of the model's tensors that the graph may hold by value, and not as inputs."""
    axes: FoundAxes | None = None
    proved: Proved | None = None
    latency_ms: float | None = None
    refusal: str = ""
    """If there is no graph, why none can be made."""


class _Record(Struct, frozen=True):
    sha256: str
    history: History


class CachedGraph(NamedTuple):
    key: str
    graph: bytes
    history: History


def save(folder: Path, cached: CachedGraph) -> None:
    graph_file, record_file = (folder / name for name in graph_files(cached.key))
    graph_file.write_bytes(cached.graph)
    record = _Record(hashlib.sha256(cached.graph).hexdigest(), cached.history)
    record_file.write_bytes(msgspec.json.encode(record))


def load(folder: Path, key: str, module: nn.Module) -> CachedGraph | None:
    """A graph that is missing or damaged only costs a conversion."""
    graph_file, record_file = (folder / name for name in graph_files(key))
    try:
        record = msgspec.json.decode(record_file.read_bytes(), type=_Record)
        graph = graph_file.read_bytes()
    except (OSError, msgspec.DecodeError):
        return None
    if record.sha256 != hashlib.sha256(graph).hexdigest():
        return None
    if (held := record.history.constants) != _digests(module, held):
        log("The run's graph holds tensors by value that have changed.")
        return None
    return CachedGraph(key, graph, record.history)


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
