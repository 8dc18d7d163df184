"""`model.onnx`: a graph without weights, converted or reused, and then the weights bound to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from offramp_export.formats.base import Route
from offramp_export.formats.onnx import convert
from offramp_export.formats.onnx.finish import finish
from offramp_export.formats.onnx.graph import Graph
from offramp_export.formats.reusable import REUSE, Reusable, Skeleton
from offramp_export.manifest import FormatEntry
from offramp_export.reference.artifact import Runner
from offramp_export.runtimes.onnxruntime import open_session
from offramp_export.trace.conversion import Conversion


class Onnx(Reusable):
    file = "model.onnx"
    _graph: Graph
    _packs = True

    def conversions(self) -> Mapping[str, Route]:
        return {name: partial(self._convert, how) for name, how in convert.ROUTES.items()}

    def skeleton(self) -> Skeleton:
        return Skeleton(self._graph.encode(), self._graph.sources)

    def bind(self, graph: bytes, path: Path) -> None:
        self._write(Graph.decode(graph), path)

    def _convert(self, how: Callable[[Conversion], ir.Model], path: Path) -> None:
        conversion = self.conversion
        model, opset = how(conversion), conversion.options.opset
        self._write(
            finish(model, conversion.signature, conversion.reference.outputs(), opset), path
        )

    def _write(self, graph: Graph, path: Path) -> None:
        self._graph = graph
        graph.write(path, self.files()[1], self.tensors, self.conversion.labels)

    def load(self, path: Path) -> Runner:
        return open_session(path)

    def load_route(self, route: str) -> Runner:
        # The job that converted the graph ran it packed. Unpacked, a `.data` is only mapped.
        self._packs = route != REUSE or not self.files()[1].exists()
        return self.load_published()

    def load_published(self) -> Runner:
        return open_session(self.path, packed=self._packs)

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        entry = replace(entry, opset=self._graph.opset, checked_packed=self._packs)
        return super().describe(entry, run)
