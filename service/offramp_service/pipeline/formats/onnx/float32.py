"""`model.onnx`: a graph without weights, converted or reused, and then the weights bound to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from offramp_service.pipeline.formats.base import Format, Route
from offramp_service.pipeline.formats.onnx import cache, convert
from offramp_service.pipeline.formats.onnx.finish import finish
from offramp_service.pipeline.formats.onnx.graph import Graph
from offramp_service.pipeline.formats.onnx.runtime import open_session
from offramp_service.pipeline.model.prepare import named_tensors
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
        self._earlier = cache.load(graphs, conversion.key) if conversion.key else None
        self._graph: Graph | None = None

    def routes(self) -> Mapping[str, Route]:
        routes = {name: partial(self._convert, how) for name, how in convert.ROUTES.items()}
        return {_REUSE: partial(self._reuse, *self._earlier), **routes} if self._earlier else routes

    def _reuse(self, graph: Graph, history: cache.History, path: Path) -> None:
        self.conversion.recall(history.boundaries)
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
        elif conversion.key and (entry["route"] != "script" or self._binds_everything(self._graph)):
            rejected = [lost for lost in entry["rejected_routes"] if lost["route"] != _REUSE]
            history = cache.History(entry["route"], rejected, conversion.reference.boundaries)
            cache.store(journal.workspace.new_graph, conversion.key, self._graph, history)
            journal.graph_key = conversion.key

    def _binds_everything(self, graph: Graph) -> bool:
        """A stale value in a branch that no probe takes would pass validation."""
        tensors = named_tensors(self.conversion.flat.model)
        bound = {id(tensors[weight.source]) for weight in graph.weights.values()}
        return all(
            id(t) in bound or name.endswith("num_batches_tracked") for name, t in tensors.items()
        )
