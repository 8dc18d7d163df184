"""`model.onnx`: a graph without weights, converted or reused, and then the weights bound to it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.formats.onnx import cache, convert
from offramp_service.pipeline.formats.onnx.finish import finish
from offramp_service.pipeline.formats.onnx.graph import Graph
from offramp_service.pipeline.formats.onnx.runtime import open_session
from offramp_service.pipeline.model.prepare import named_tensors
from offramp_service.pipeline.reuse.digest import bytes_of
from offramp_service.pipeline.tracing.conversion import Conversion
from offramp_service.pipeline.validation.artifact import Runner

_REUSE = "reuse"


class Onnx(Format):
    name = "onnx"
    file = "model.onnx"
    stage = "convert"

    def __init__(self, conversion: Conversion) -> None:
        super().__init__(conversion)
        graphs = conversion.journal.workspace.graphs
        self._earlier = cache.load(graphs, conversion.key.digest) if conversion.key else None
        if self._earlier and (held := self._earlier[1].constants) != self._digests(held):
            conversion.journal.log("The run's graph holds tensors by value that have changed.")
            self._earlier = None
        self._graph: Graph | None = None

    def routes(self) -> Mapping[str, Route]:
        routes = {name: partial(self._convert, how) for name, how in convert.ROUTES.items()}
        return {_REUSE: partial(self._reuse, *self._earlier), **routes} if self._earlier else routes

    def _reuse(self, graph: Graph, history: cache.History, path: Path) -> None:
        self.conversion.recall(history.boundaries, history.caveats)
        self._write(graph, path)

    def _convert(self, how: Callable[[Conversion], ir.Model], path: Path) -> None:
        self._write(finish(how(self.conversion), self.conversion), path)

    def _write(self, graph: Graph, path: Path) -> None:
        self._graph = graph
        graph.write(path, named_tensors(self.conversion.flat.model))

    def load(self, path: Path) -> Runner:
        return open_session(path)

    def passed(self, entry: dict[str, Any], run: Runner) -> None:
        assert self._graph is not None
        conversion, journal = self.conversion, self.conversion.journal
        entry["opset"] = self._graph.opset
        if self._earlier and entry["route"] == _REUSE:
            history = self._earlier[1]
            entry.update(route=history.route, rejected_routes=history.rejected_routes)
            journal.graph_reused = True
        elif key := conversion.key:
            rejected = [lost for lost in entry["rejected_routes"] if lost["route"] != _REUSE]
            # A compiled graph has both sides of each branch, whatever the example used.
            held = self._unbound(self._graph, None if entry["route"] == "script" else key.used)
            boundaries, constants = conversion.reference.boundaries, self._digests(held)
            history = cache.History(
                entry["route"], rejected, boundaries, constants, key.axes, conversion.caveats
            )
            cache.store(journal.workspace.new_graph, key.digest, self._graph, history)
            journal.graph_key = key.digest

    def _unbound(self, graph: Graph, among: Collection[str] | None) -> list[str]:
        """The tensors that are no inputs of the graph. A stale one could pass every probe."""
        tensors = named_tensors(self.conversion.flat.model)
        bound = {id(tensors[weight.source]) for weight in graph.weights.values()}
        return [
            name
            for name, tensor in tensors.items()
            if id(tensor) not in bound and (among is None or name in among)
            if tensor.layout == torch.strided and not name.endswith("num_batches_tracked")
        ]

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        tensors = named_tensors(self.conversion.flat.model)
        return {n: hashlib.sha256(bytes_of(tensors[n])).hexdigest() for n in names if n in tensors}
