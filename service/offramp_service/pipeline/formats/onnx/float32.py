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
    file = "model.onnx"

    def __init__(self, name: str, conversion: Conversion, made_from: Format | None = None) -> None:
        super().__init__(name, conversion, made_from)
        key, model = conversion.key, conversion.flat.model
        self._earlier = cache.load(conversion.journal, key.digest, model) if key else None
        self._graph: Graph | None = None

    def routes(self) -> Mapping[str, Route]:
        routes = {name: partial(self._convert, how) for name, how in convert.ROUTES.items()}
        return {_REUSE: partial(self._reuse, *self._earlier), **routes} if self._earlier else routes

    def _reuse(self, graph: Graph, history: cache.History, path: Path) -> None:
        self.conversion.recall(history.boundaries, history.caveats)
        self._write(graph, path)

    def _convert(self, how: Callable[[Conversion], ir.Model], path: Path) -> None:
        conversion = self.conversion
        model, opset = how(conversion), conversion.options.opset
        self._write(
            finish(model, conversion.signature, conversion.reference.outputs(), opset), path
        )

    def _write(self, graph: Graph, path: Path) -> None:
        self._graph = graph
        tensors, labels = named_tensors(self.conversion.flat.model), self.conversion.journal.labels
        graph.write(path, self.files()[1], tensors, labels)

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
            among = None if entry["route"] == "script" else key.used
            constants = cache.held_by_value([self._graph], conversion.flat.model, among)
            boundaries = conversion.reference.boundaries
            history = cache.History(
                entry["route"], rejected, boundaries, constants, key.axes, conversion.caveats
            )
            cache.store(journal.workspace.new_graph, key.digest, self._graph, history)
            journal.graph_key = key.digest
