"""`model.onnx`: a graph without weights, converted or reused, and then the weights bound to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from offramp.snapshot.format.description import WEIGHTS
from offramp_export.formats import checks
from offramp_export.formats.base import Route
from offramp_export.formats.onnx import convert
from offramp_export.formats.onnx.finish import finish
from offramp_export.formats.onnx.graph import Beside, Graph
from offramp_export.formats.onnx.guards import Rejects
from offramp_export.formats.onnx.oldest import oldest_runtime
from offramp_export.formats.reusable import REUSE, Reusable, Skeleton
from offramp_export.made_up import Check
from offramp_export.manifest import FormatEntry, Ports
from offramp_export.model.signature import Tensors
from offramp_export.model.tensors import is_held_narrow
from offramp_export.reference.artifact import Runner
from offramp_export.reference.extremes import extremes_of, with_infinity
from offramp_export.reference.reference import Probe
from offramp_export.reference.verdict import judge
from offramp_export.refusal import some
from offramp_export.runtimes.onnxruntime import open_session
from offramp_export.trace.conversion import Conversion


class Onnx(Reusable):
    file = "model.onnx"
    _graph: Graph
    _is_proved_packed = False

    def conversions(self) -> Mapping[str, Route]:
        return {name: partial(self._convert, how) for name, how in convert.ROUTES.items()}

    def skeleton(self) -> Skeleton:
        return Skeleton(self._graph.encode(), self._graph.sources)

    def bind(self, graph: bytes, path: Path) -> None:
        self._write(Graph.decode(graph), path)

    def _convert(self, how: Callable[[Conversion], ir.Model], path: Path) -> None:
        reference, model = self.conversion.reference, how(self.conversion)

        def write(model: ir.Model, finite: Collection[str]) -> None:
            rejects, opset = Rejects(self._without_nan, finite), self.conversion.options.opset
            self._write(
                finish(model, reference.signature, reference.outputs(), opset, rejects), path
            )

        if not (probes := dict(with_infinity(reference))):
            write(model, ())
            return
        write(model.clone(), ())
        # A translation that selects by multiplying with zeros makes NaN of an infinity.
        run = self.load_published()
        wrong = (
            probe for probe in probes if judge(run, reference, probe, reference.tolerance).problem
        )
        if names := sorted({name for probe in wrong for name in probes[probe]}):
            write(model, names)
            reference.warn(f"The ONNX files raise an error for an infinity in {some(names)}.")

    @property
    def _without_nan(self) -> list[str]:
        """onnxruntime's kernels turn NaN into plausible numbers, and mending them all is slow."""
        meant = extremes_of(self.conversion.reference).meant_for_nan
        floats = (spec.name for spec in self.signature.inputs if spec.dtype.is_floating_point)
        return [name for name in floats if name not in meant]

    @property
    def settings(self) -> str:
        return repr(self._without_nan)

    def _write(self, graph: Graph, path: Path) -> None:
        self._graph = graph
        files = self.files()
        beside = Beside(files[1], files[-1], self.conversion.request.weights)
        graph.write(path, beside, self.tensors, self.conversion.labels)

    def files(self) -> list[Path]:
        alias = [] if self.conversion.options.hub_name else [self.path.with_name(WEIGHTS)]
        return [*super().files(), *alias]

    @property
    def ports(self) -> Ports:
        return self._graph.ports

    @property
    def _is_lean(self) -> bool:
        return self._is_proved_packed or is_held_narrow(self.model)

    def load(self, path: Path) -> Runner:
        return open_session(path)

    def load_published(self) -> Runner:
        return open_session(self.path, lean=self._is_lean)

    def load_route(self, route: str) -> Runner:
        # By the job that converted the graph. Unpacked, external weights are only mapped.
        self._is_proved_packed = route == REUSE and len(self.written()) > 1
        return self.load_published()

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        entry = replace(entry, opset=self._graph.opset, checked_packed=not self._is_lean)
        entry = replace(entry, oldest_onnxruntime=oldest_runtime([self._graph.model]))
        entry = replace(entry, rejects_nan=self._without_nan or None)
        entry = replace(entry, graphs={self.file: self.ports}, checks=self._checks(run))
        return super().describe(entry, run)

    def _checks(self, run: Runner) -> list[Check]:
        """One that the file misses is a probe like any other."""
        reference = self.conversion.reference

        def objection(inputs: Tensors) -> str:
            sizes = self.signature.sizes_of(inputs)
            probe = Probe(checks.MADE_UP, inputs, reference.run(inputs), sizes, in_range=False)
            return judge(run, reference, probe, reference.tolerance).problem

        subject = checks.of_one_graph(self, run)
        return checks.checks_of(dataclasses.replace(subject, objection=objection))
