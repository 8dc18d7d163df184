"""The folder's graphs in reduced precision, under the names that transformers.js looks for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from offramp.snapshot.options import GENERATE
from offramp_export.formats.base import Format
from offramp_export.formats.generate import trials
from offramp_export.formats.generate.bundle import Folder, Generate
from offramp_export.formats.generate.steps import Step
from offramp_export.formats.onnx import reduced, reducing
from offramp_export.reference.artifact import Findings
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.language import FOUR_BITS
from offramp_export.runtimes.decoding import MERGER


class _Variant(Folder, reduced.Reduced):
    needs = GENERATE
    made_from: Generate

    @property
    def steps(self) -> list[Step]:  # type: ignore[override]
        return [step for step in self.made_from.steps if step.stem != MERGER]

    def originals(self) -> Mapping[tuple[Path, Path], reducing.Original]:
        scratch = self.conversion.request.scratch / GENERATE
        scratch.mkdir(exist_ok=True)
        return {
            self.graph_files(step): reducing.Original(self._source_of(step, scratch), scratch)
            for step in self.steps
        }

    def _source_of(self, step: Step, scratch: Path) -> Path:
        return self.made_from.graph_files(step)[0]

    def compare(self, run: Any) -> Findings:
        return trials.validate(run, self.conversion.reference, self.tolerance, [])

    def logits(self, run: Any) -> Iterator[tuple[Tensor, Tensor]]:
        yield from super().logits(run)
        yield trials.on_its_own_text(run, self.conversion.reference)


class _Float16(_Variant):
    suffix, tolerance = "_fp16", reduced.FLOAT16

    def reductions(self) -> Mapping[str, reducing.Reduction]:
        return reducing.TO_FLOAT16

    def _source_of(self, step: Step, scratch: Path) -> Path:
        """The fused attention would stay in float32, which a GPU leaves to the CPU."""
        return self.made_from.unfused(step, scratch)


class _Int8(_Variant):
    suffix, tolerance, races = "_quantized", reduced.INT8, True

    def reductions(self) -> Mapping[str, reducing.Reduction]:
        return reducing.TO_INT8


class _Int4(_Variant):
    suffix, limit = "_q4", FOUR_BITS
    tolerance = AverageTolerance(0.5)
    """On a trial of four positions, a sound file of SmolLM2-135M is 41% off."""

    def reductions(self) -> Mapping[str, reducing.Reduction]:
        return reducing.TO_INT4


VARIANTS: dict[str, type[Format]] = {"onnx-fp16": _Float16, "onnx-int8": _Int8, "onnx-int4": _Int4}
