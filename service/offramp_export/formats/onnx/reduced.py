"""The files of reduced precision, made from the validated `model.onnx`."""

from __future__ import annotations

import dataclasses
import hashlib
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import onnx
import torch
from msgspec.structs import replace
from torch import Tensor

from offramp.snapshot import prompts
from offramp_export.cache import store
from offramp_export.cache.store import CachedGraph, History
from offramp_export.formats import checks
from offramp_export.formats.base import Format, Route
from offramp_export.formats.onnx import reducing
from offramp_export.formats.onnx.float32 import Onnx
from offramp_export.formats.onnx.oldest import oldest_runtime
from offramp_export.formats.onnx.reducing import Original, Reduction
from offramp_export.formats.timing import latencies_ms
from offramp_export.manifest import FormatEntry
from offramp_export.reference.artifact import MORE_PRECISION, Findings, Runner
from offramp_export.reference.calibration import split_samples
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.language import EIGHT_BITS, FOUR_BITS, Closeness
from offramp_export.reference.overflow import Overflow
from offramp_export.refusal import Refusal
from offramp_export.runtimes.onnxruntime import open_session
from offramp_export.trace.conversion import Conversion

FLOAT16, INT8, INT4 = AverageTolerance(0.01), AverageTolerance(0.1), AverageTolerance(0.3)
_MOSTLY_WEIGHTS = 2**20
"""In a file of fewer bytes, the nodes that a reduction adds may outweigh what it saves."""
_SLOWER, _NOISE_MS = 1.1, 0.1


class Reduced(Format):
    """A variant of another format's files, which is measured beside those."""

    limit = EIGHT_BITS
    """For a language model, besides the `tolerance`."""

    def __init__(self, name: str, conversion: Conversion, made_from: Format | None = None) -> None:
        super().__init__(name, conversion, made_from)
        self._oldest: dict[str | None, str] = {}
        self._key = hashlib.sha256(
            f"route of {conversion.request.part}/{name}".encode()
        ).hexdigest()
        earlier = store.load(conversion.request.graphs, self._key, conversion.flat.model)
        self._champion = earlier.history.route if earlier and self.races else None

    @abstractmethod
    def reductions(self) -> Mapping[str, Reduction]:
        """By the names of their routes, best first."""

    @abstractmethod
    def originals(self) -> Mapping[tuple[Path, Path], Original]:
        """By the files of their reduced graph and of its weights past 2 GB."""

    @cached_property
    def _originals(self) -> Mapping[tuple[Path, Path], Original]:
        return self.originals()

    def routes(self) -> Mapping[str, Route]:
        """A run races once. Its files would otherwise need other runtimes from step to step."""
        ordered = sorted(self.reductions().items(), key=lambda item: item[0] != self._champion)
        return {name: partial(self._write, name, how) for name, how in ordered}

    @property
    def rivals(self) -> Collection[str]:
        return [route for route in super().rivals if route != self._champion]

    def graph_to_keep(self, entry: FormatEntry) -> CachedGraph | None:
        return CachedGraph(self._key, b"", History(entry.route or "")) if self.races else None

    def _write(self, route: str, how: Reduction, path: Path) -> None:
        self._check_range(route)

        def saved() -> Iterator[onnx.ModelProto]:
            for files, original in self._originals.items():
                reducing.save(model := original.reduced(how), *files, self.conversion.labels)
                yield model

        self._oldest[route] = oldest_runtime(saved())

    def validate(self, run: Runner) -> Findings:
        assert self.made_from is not None
        if self.size() >= self.made_from.size() > _MOSTLY_WEIGHTS:
            raise Refusal("conversion_failed", f"It is no smaller than {self.made_from.file}.")
        findings, logits = self.compare(run), list(self.logits(run))
        if not logits:
            return findings
        closeness = Closeness.of(logits)
        if (problem := closeness.objection(self.limit)) and not self.conversion.reference.accepts:
            raise Refusal("precision_lost", f"As a language model, {problem}. {MORE_PRECISION}")
        return dataclasses.replace(findings, closeness=closeness)

    def compare(self, run: Runner) -> Findings:
        return super().validate(run)

    def logits(self, run: Runner) -> Iterator[tuple[Tensor, Tensor]]:
        """For a model that generates, PyTorch's and the file's on the calls that were given."""
        reference = self.conversion.reference
        model = prompts.pretrained(reference.flat.model)
        if not (model and model.can_generate() and ("logits",) in reference.output_paths):
            return
        index = reference.output_paths.index(("logits",))
        name = f"{'decoder_' * model.config.is_encoder_decoder}attention_mask"
        for probe in (p for p in reference.probes if p.given and not self.misfit(p.inputs)):
            pair = probe.outputs[index], self.answer(run, probe.inputs, probe.outputs)[index]
            given = zip(self.signature.inputs, probe.inputs, strict=True)
            masks = (t for spec, t in given if spec.name == name and t.shape == pair[0].shape[:-1])
            is_text = next(masks, torch.ones(pair[0].shape[:-1])).bool()
            yield pair[0][is_text], pair[1][is_text]

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        assert self.tolerance is not None
        assert self.made_from is not None
        original = self.made_from.load(self.source)
        ours, theirs = latencies_ms([self.workload(run), self.workload(original)])
        entry = replace(
            entry,
            oldest_onnxruntime=self._oldest[entry.route],
            tolerance=self.tolerance.share,
            relative_error=(entry.tolerance_used or 0) * self.tolerance.share,
            latency_ms=ours,
            float32_latency_ms=theirs,
            float32_size=self.made_from.size(),
        )
        if self.conversion.reference.accepts:
            return replace(entry, tolerance="accept_reduced", tolerance_used=None)
        return entry

    def caveats(self, entry: FormatEntry) -> list[str]:
        ours, theirs = entry.latency_ms or 0, entry.float32_latency_ms or 0
        caveat = (
            f"is slower than float32 on the worker's processor: {ours:.3g} ms against "
            f"{theirs:.3g} ms. Measure it where it will run."
        )
        return [caveat] if ours > _SLOWER * theirs + _NOISE_MS else []

    def _check_range(self, route: str) -> None:
        """onnxruntime hides an overflow of float16 on a CPU, so PyTorch looks for it."""
        reference = self.conversion.reference
        if route in reducing.TO_FLOAT16:
            with Overflow(products_only=route == "products"):
                reference.run(reference.example.inputs)


class _OneGraph(Reduced):
    needs = "onnx"

    def originals(self) -> Mapping[tuple[Path, Path], Original]:
        graph, data = self.files()
        return {(graph, data): Original(self.source, self.conversion.request.scratch)}

    def load(self, path: Path) -> Runner:
        return open_session(path)

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        assert isinstance(self.made_from, Onnx)
        made = checks.checks_of(checks.of_one_graph(self, run))
        entry = replace(entry, graphs={self.file: self.made_from.ports}, checks=made)
        return super().describe(entry, run)


class OnnxFloat16(_OneGraph):
    file = "model.fp16.onnx"
    tolerance = FLOAT16

    def reductions(self) -> Mapping[str, Reduction]:
        return reducing.TO_FLOAT16


class OnnxInt8(_OneGraph):
    file = "model.int8.onnx"
    tolerance = INT8
    races = True

    def reductions(self) -> Mapping[str, Reduction]:
        names = [spec.name for spec in self.signature.inputs]
        feeds = [
            {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            for inputs in split_samples(self.conversion.reference)
        ]
        static = {"static": partial(Original.static, feeds=feeds)} if feeds else {}
        return {**reducing.TO_INT8, **static}


class OnnxInt4(_OneGraph):
    file = "model.int4.onnx"
    tolerance, limit = INT4, FOUR_BITS

    def reductions(self) -> Mapping[str, Reduction]:
        return reducing.TO_INT4
