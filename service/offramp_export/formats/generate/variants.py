"""The folder's graphs in reduced precision, under the names that transformers.js looks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from offramp.snapshot.options import GENERATE
from offramp_export.formats.base import Format, Route
from offramp_export.formats.generate import trials
from offramp_export.formats.generate.bundle import Folder
from offramp_export.formats.generate.steps import Step
from offramp_export.formats.onnx import reduced, reducing
from offramp_export.reference.artifact import Findings
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.language import FOUR_BITS
from offramp_export.runtimes.decoding import MERGER


class _Variant(Folder, reduced.Reduced):
    needs = GENERATE
    reductions: ClassVar[Mapping[str, reducing.Reduction]]
    made_from: Folder

    @property
    def steps(self) -> list[Step]:  # type: ignore[override]
        return [step for step in self.made_from.steps if step.stem != MERGER]

    @cached_property
    def _originals(self) -> list[reducing.Original]:
        scratch = self.conversion.request.scratch / GENERATE
        scratch.mkdir(exist_ok=True)
        return [reducing.Original(self.made_from.graph_files(s)[0], scratch) for s in self.steps]

    def routes(self) -> Mapping[str, Route]:
        return {name: partial(self._write, name) for name in self.reductions}

    def _write(self, route: str, path: Path) -> None:
        self.check_range(route)
        for step, original in zip(self.steps, self._originals, strict=True):
            model = original.reduced(self.reductions[route])
            reducing.save(model, *self.graph_files(step), self.conversion.labels)

    def compare(self, run: Any) -> Findings:
        return trials.validate(run, self.conversion.reference, self.tolerance, [])

    def logits(self, run: Any) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().logits(run)
        yield trials.on_its_own_text(run, self.conversion.reference)


class _Float16(_Variant):
    suffix, tolerance, reductions = "_fp16", reduced.FLOAT16, reducing.TO_FLOAT16


class _Int8(_Variant):
    suffix, tolerance, reductions, races = "_quantized", reduced.INT8, reducing.TO_INT8, True


class _Int4(_Variant):
    suffix, reductions, limit = "_q4", reducing.TO_INT4, FOUR_BITS
    tolerance = AverageTolerance(0.5)
    """On a trial of four positions, a sound file of SmolLM2-135M is 41% off."""


VARIANTS: dict[str, type[Format]] = {"onnx-fp16": _Float16, "onnx-int8": _Int8, "onnx-int4": _Int4}
