"""`model.fp16.onnx` and `model.int8.onnx`, made from the validated `model.onnx`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from offramp_export.formats.base import Format, Route
from offramp_export.formats.onnx import reducing
from offramp_export.formats.onnx.reducing import Original, Reduction
from offramp_export.formats.timing import latencies_ms
from offramp_export.manifest import FormatEntry
from offramp_export.reference.artifact import Runner
from offramp_export.reference.calibration import split_samples
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.overflow import Overflow
from offramp_export.runtimes.onnxruntime import open_session

FLOAT16, INT8 = AverageTolerance(0.01), AverageTolerance(0.1)
_SLOWER, _NOISE_MS = 1.1, 0.1


class Reduced(Format):
    """A variant of another format's files, which is measured beside those."""

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        assert self.tolerance is not None
        assert self.made_from is not None
        original = self.made_from.load(self.source)
        ours, theirs = latencies_ms([self.workload(run), self.workload(original)])
        entry = replace(
            entry,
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

    def check_range(self, route: str) -> None:
        """onnxruntime hides an overflow of float16 on a CPU, so PyTorch looks for it."""
        reference = self.conversion.reference
        if route in reducing.TO_FLOAT16:
            with Overflow(products_only=route == "products"):
                reference.run(reference.example.inputs)


class _OneGraph(Reduced):
    needs = "onnx"

    @cached_property
    def _original(self) -> Original:
        return Original(self.source, self.conversion.request.scratch)

    def _routes(self, reductions: Mapping[str, Reduction]) -> dict[str, Route]:
        return {name: partial(self._write, name, how) for name, how in reductions.items()}

    def _write(self, route: str, how: Reduction, path: Path) -> None:
        self.check_range(route)
        reducing.save(self._original.reduced(how), path, self.files()[1], self.conversion.labels)

    def load(self, path: Path) -> Runner:
        return open_session(path)


class OnnxFloat16(_OneGraph):
    file = "model.fp16.onnx"
    tolerance = FLOAT16

    def routes(self) -> Mapping[str, Route]:
        return self._routes(reducing.TO_FLOAT16)


class OnnxInt8(_OneGraph):
    file = "model.int8.onnx"
    tolerance = INT8
    races = True

    def routes(self) -> Mapping[str, Route]:
        names = [spec.name for spec in self.signature.inputs]
        feeds = [
            {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
            for inputs in split_samples(self.conversion.reference)
        ]
        static = {"static": partial(Original.static, feeds=feeds)} if feeds else {}
        return self._routes({**reducing.TO_INT8, **static})
