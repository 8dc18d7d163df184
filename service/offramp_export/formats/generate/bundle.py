"""The folder's graphs, converted or reused, and the settings that runtimes read beside them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from offramp_export.cache import store as cache
from offramp_export.formats.base import Format, Route
from offramp_export.formats.generate import trials
from offramp_export.formats.generate.convert import convert
from offramp_export.formats.generate.decoding import Decoding, Graphs
from offramp_export.formats.generate.settings import for_genai
from offramp_export.formats.generate.steps import Decoder, Step, steps_of
from offramp_export.formats.onnx.graph import Graph
from offramp_export.formats.reusable import REUSE
from offramp_export.model import generator
from offramp_export.model.prepare import named_tensors
from offramp_export.reference.artifact import Findings
from offramp_export.runtimes.onnxruntime import open_session

_TIMED_TOKENS = 8


class Folder(Format):
    """Graphs that generate together, in `onnx/`."""

    file = "onnx/"
    suffix = ""
    steps: list[Step]

    def graph_files(self, step: Step) -> tuple[Path, Path]:
        """The graph, and the file for its weights past 2 GB."""
        path = self.path / f"{step.stem}{self.suffix}.onnx"
        return path, path.with_suffix(".onnx_data")

    def files(self) -> list[Path]:
        return [path for step in self.steps for path in self.graph_files(step)]

    def load(self, path: Path) -> Any:
        return Graphs(self.steps, [open_session(self.graph_files(step)[0]) for step in self.steps])

    def workload(self, run: Any) -> Callable[[], object]:
        model = self.steps[-1].model
        source = generator.source(model, 1, 16) if model.config.is_encoder_decoder else {}
        ids = generator.tokens(model, 1, _TIMED_TOKENS)
        return lambda: list(map(Decoding(run, 1, source).feed, ids.split(1, 1)))

    def describe(self, entry: dict[str, Any]) -> None:
        output = self.conversion.journal.workspace.output
        entry["graphs"] = {
            self.graph_files(step)[0].relative_to(output).as_posix(): {
                "inputs": [spec.describe() for spec in step.inputs],
                "outputs": [spec.describe() for spec in step.outputs],
            }
            for step in self.steps
        }
        entry["file"] = list(entry["graphs"])[-1]


class Generate(Folder):
    _graphs: list[tuple[Graph, list[int]]]
    """Each with the lengths at which its assumptions end."""

    @cached_property
    def steps(self) -> list[Step]:  # type: ignore[override]
        flat = self.conversion.flat
        return steps_of(generator.generator(flat.model), flat.upcast)

    @cached_property
    def _keys(self) -> list[str]:
        """The job's key goes by what an uncached call reads, so the whole config is added."""
        if (key := self.conversion.key) is None:
            return []
        config = self.steps[-1].model.config.to_dict()
        settings = json.dumps(config | {"_name_or_path": ""}, sort_keys=True, default=repr)
        return [key.of(f"{settings}{step.stem}") for step in self.steps]

    @property
    def _genai_config(self) -> Path:
        return self.path.with_name("genai_config.json")

    def files(self) -> list[Path]:
        return [*super().files(), self._genai_config]

    def routes(self) -> Mapping[str, Route]:
        journal, model = self.conversion.journal, self.steps[-1].model
        earlier = [found for key in self._keys if (found := cache.load(journal, key, model))]
        routes: dict[str, Route] = {"dynamo": self._convert}
        if len(earlier) < len(self.steps):
            return routes
        graphs = [(Graph.decode(graph), history.lengths) for graph, history in earlier]
        return {REUSE: partial(self._write, graphs), **routes}

    def _convert(self, path: Path) -> None:
        self._write([convert(step, self.conversion.options.opset) for step in self.steps], path)

    def _write(self, graphs: list[tuple[Graph, list[int]]], path: Path) -> None:
        self._graphs, journal = graphs, self.conversion.journal
        path.mkdir(exist_ok=True)
        for step, (graph, _) in zip(self.steps, graphs, strict=True):
            graph.write(*self.graph_files(step), named_tensors(step.model), journal.labels)
        if isinstance(decoder := self.steps[-1], Decoder) and (config := for_genai(decoder)):
            self._genai_config.write_text(json.dumps(config, indent=2))

    def validate(self, run: Any) -> Findings:
        return trials.validate(run, self.conversion.reference, None, self._graphs[-1][1])

    def passed(self, entry: dict[str, Any], run: Any) -> None:
        journal, key = self.conversion.journal, self.conversion.key
        self.describe(entry)
        entry["reused"], entry["route"] = entry["route"] == REUSE, "dynamo"
        journal.reused.append(entry["reused"])
        if key is None or entry["reused"]:
            return
        # Each graph binds only its own part of the model.
        sources = set().union(*(graph.sources for graph, _ in self._graphs))
        constants = cache.held_by_value(sources, self.steps[-1].model, key.used)
        for name, (graph, lengths) in zip(self._keys, self._graphs, strict=True):
            history = cache.History("dynamo", constants=constants, lengths=lengths)
            cache.store(journal, name, graph.encode(), history)
