"""Compares the worker's model with the outputs that the trainer recorded for one call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from offramp.snapshot.format.samples import thinned
from offramp_export.evidence.batches import treats_rows_alone
from offramp_export.evidence.calls import Call
from offramp_export.model.flat import Method, Outputs
from offramp_export.model.signature import BoundCall, parameters_of
from offramp_export.model.state import State
from offramp_export.reference.compare import AverageTolerance, Tolerance
from offramp_export.reference.rounding import Rounding, noting_autocast
from offramp_export.refusal import Refusal, some

_MARGIN = 5
"""The trainer's outputs may be this many times as far off as those of a simulated precision."""
OUTLIERS = 10
"""And one element this many times as far as that again."""
_MOST_SIMULATIONS = 6
_MEANINGLESS = 0.25
_BFLOAT16_BITS, _FLOAT32_BITS = 7, 23


class Differs(Exception):
    """The worker's model does not compute what the trainer's did. Its text says where."""


class Inconclusive(Exception):
    """Its text completes the sentence "A recorded call proves nothing, since ..."."""


@dataclass(frozen=True)
class Expected:
    """One of the trainer's outputs, and how far from it the worker's own may lie."""

    path: str
    shape: tuple[int, ...]
    stride: int
    values: Tensor
    allowed: float = 0
    """As RMS, a share of the output's own. For integers, the share of elements."""

    @property
    def name(self) -> str:
        return self.path or "output"

    def among(self, outputs: Outputs) -> Tensor:
        return thinned(outputs[self.path], self.stride)

    def error(self, outputs: Outputs) -> float:
        if self.path not in outputs or tuple(outputs[self.path].shape) != self.shape:
            return math.inf
        return AverageTolerance(1).compare(self.values, self.among(outputs)).tolerance_used

    def matches(self, outputs: Outputs, tolerance: Tolerance) -> bool:
        if (error := self.error(outputs)) == math.inf:
            return False
        if tolerance.compare(self.values, self.among(outputs)).passes:
            return True
        if error > self.allowed or not self.values.is_floating_point():
            return error <= self.allowed
        return Tolerance(OUTLIERS * self.allowed).compare(self.values, self.among(outputs)).passes

    def is_near(self, outputs: Outputs, share: float, tolerance: Tolerance) -> bool:
        """A file may be as far from the trainer as the worker's model is, and its own `share`."""
        return self.error(outputs) <= self.allowed + share or self.matches(outputs, tolerance)

    def first_rows(self, count: int) -> Expected:
        return replace(self, shape=(count, *self.shape[1:]), values=self.values[:count])

    def excusing(self, where: Tensor, ours: Outputs) -> Expected:
        return replace(self, values=torch.where(where, self.among(ours), self.values))


@dataclass(frozen=True)
class Comparison:
    method: Method
    tolerance: Tolerance
    skips_padding: bool
    """Whether the trainer's attention computes nothing at padded positions."""
    is_read: Callable[[str], bool] = lambda name: True
    """Whether the model's code may read an attribute of this name."""
    names: Mapping[str, str] | None = None
    """The paths of the outputs, by the names that they have in the files."""
    is_selection: bool = False
    """Whether the worker's outputs are only those that the user wants."""
    before_steps: Collection[str] = ()
    """The outputs that the worker's model had while its cache was still on."""

    def of(self, call: Call, ours: Outputs) -> list[Expected]:
        """The trainer's outputs for a call, if the worker's model gives the same.

        Raises:
            Differs: It does not.
            Inconclusive: They leave nothing to compare, or the trainer's model would not give them
                again either.
        """
        try:
            return self._compare(call, ours)
        except Differs:
            if excuse := self._excuse(call):
                raise Inconclusive(excuse) from None
            raise

    def _compare(self, call: Call, ours: Outputs) -> list[Expected]:
        outputs, bits = self._paired(call, ours), call.recorded.sample.mantissa_bits
        if not any(output.values.isfinite().any() for output in outputs):
            raise Inconclusive("the trainer's outputs are empty or not finite")
        if self.skips_padding:
            outputs = _without_padding(self.method, call, ours, outputs)

        def failing() -> list[Expected]:
            return [each for each in outputs if not each.matches(ours, self.tolerance)]

        if failing():
            outputs = self._without_fused_rows(call, ours, outputs)
        is_ragged = False
        for seed in range(_MOST_SIMULATIONS):  # A few elements may move little in one, by chance.
            if paths := [each.path for each in failing()]:
                moved, bits, is_ragged = self._simulate(call, ours, bits, seed)
                outputs = [_allowing(each, ours, moved, bits, paths) for each in outputs]
        for output in failing():
            shape = tuple(ours[output.path].shape)
            if shape != output.shape and bits < _FLOAT32_BITS and is_ragged:
                raise Inconclusive(f"the size of {output.name!r} depends on rounding")
            if shape != output.shape:
                raise Differs(f"{output.name!r} has the shape {[*shape]}, not {[*output.shape]}")
            raise Differs(
                f"{output.name!r} is off by {output.error(ours):.2%}, and the trainer's precision "
                f"explains at most {output.allowed:.2%}"
            )
        if all(output.allowed > _MEANINGLESS for output in outputs):
            raise Inconclusive("the trainer's precision alone changes most of the result")
        return outputs

    def _paired(self, call: Call, ours: Outputs) -> list[Expected]:
        sample = call.recorded.sample
        paths = [each.path for each in sample.outputs]
        if call.has_expected_outputs:
            paths = self._paths_meant(paths, list(ours))
        elif sample.had_labels and len(paths) == len(ours) and not self.is_selection:
            paths = list(ours) if set(paths) - set(ours) else paths  # From (loss, y) to (y,).
        # A cache is no output of a file.
        known = {*ours, *self.before_steps}
        lacking = [p for p in paths if p not in known and not p.startswith("past_key_values")]
        if lacking and not (sample.had_labels or self.is_selection):
            raise Differs(f"the outputs {some(lacking)} are missing")
        surplus = [path for path, output in ours.items() if path not in paths and output.dim()]
        if surplus and not (sample.had_labels or sample.is_shortened or call.has_expected_outputs):
            raise Differs(f"it has the further outputs {some(surplus)}")
        return [
            Expected(path, each.shape, each.stride, values.to(ours[path].dtype))
            for path, each, values in zip(paths, sample.outputs, call.recorded.outputs, strict=True)
            if path in ours
        ]

    def _paths_meant(self, given: list[str], ours: list[str]) -> list[str]:
        """`expected_outputs` may be nested like the result, or named, or only in order."""
        if set(given) <= set(ours) or (self.is_selection and set(given) & set(ours)):
            return given
        if self.names and set(given) <= self.names.keys():
            return [self.names[name] for name in given]
        if len(given) not in (1, len(ours)):
            raise Refusal(
                "bad_options",
                f"expected_outputs holds {len(given)} tensors, and the model returns "
                f"{len(ours)}: {', '.join(self.names or ours)}.",
            )
        return ours[: len(given)]

    def _simulate(
        self, call: Call, ours: Outputs, bits: int, seed: int
    ) -> tuple[Outputs, int, bool]:
        """One run in that precision, the bits to assume next, and whether values decide a size."""
        asked: list[bool] = []
        rounding = Rounding(seed, mantissa_bits=bits)
        with suppress(Exception), noting_autocast(lambda: asked.append(True)), rounding:
            ours = self.method.outputs(call.arguments)
        return ours, min(bits, _BFLOAT16_BITS) if asked else bits, rounding.selects

    def _without_fused_rows(
        self, call: Call, ours: Outputs, outputs: Sequence[Expected]
    ) -> list[Expected]:
        """In eval mode, `TransformerEncoder` zeroes padded rows, which no artifact does."""
        if not any(isinstance(m, nn.TransformerEncoder) for m in self.method.model.modules()):
            return list(outputs)
        torch.backends.mha.set_fastpath_enabled(True)
        try:
            fused = self.method.outputs(call.arguments)
        finally:
            torch.backends.mha.set_fastpath_enabled(False)
        excused = []
        for output in outputs:
            if output.error(fused) < output.error(ours) < math.inf:
                differs = ~output.among(fused).isclose(output.among(ours), rtol=1e-3, atol=1e-4)
                if differs.float().mean() > 0.95:
                    raise Inconclusive(
                        "the trainer's TransformerEncoder zeroes padded rows, the artifacts do "
                        f"not, and that changes {output.name!r}. Build it with "
                        "enable_nested_tensor=False, or mask those rows yourself"
                    )
                output = output.excusing(differs, ours)
            excused.append(output)
        return excused

    def _excuse(self, call: Call) -> str:
        """Why the trainer's own model would not give the recorded outputs any more."""
        if changed := list(filter(self.is_read, call.recorded.sample.changed_attributes)):
            return f"{some(changed)} changed between the recorded call and submit()"
        if call.is_shortened and not treats_rows_alone(self.method, call.recorded):
            return "`max_bytes` left out rows of a batch, on which the others depend"
        with suppress(Exception), State(self.method.model):
            once, again = (self.method.run(call.arguments) for _ in range(2))
            if not self.tolerance.is_close(once, again):
                return "the model does not give the same result twice"
        return ""


def _allowing(
    output: Expected, ours: Outputs, moved: Outputs, bits: int, failing: Collection[str]
) -> Expected:
    """Allow an output that fails what one simulation has moved it by."""
    if output.path not in failing or ours[output.path].shape != output.shape:
        return output
    noise = replace(output, values=output.among(ours)).error(moved)
    if output.values.is_floating_point():
        noise = max(noise, 2.0 ** -(bits + 1))  # The output's own rounding.
    elif bits < _FLOAT32_BITS:  # A near tie may flip in the trainer and in no simulation.
        noise = max(noise, 1 / _MARGIN / max(output.values.numel(), 1))
    return replace(output, allowed=max(output.allowed, _MARGIN * noise))


def _without_padding(
    method: Method, call: Call, ours: Outputs, outputs: Sequence[Expected]
) -> list[Expected]:
    inputs = BoundCall.bind(parameters_of(method.model, method.name), *call.arguments).tensors()
    masks = [tensor for name, tensor in inputs.items() if name.endswith("attention_mask")]
    excused = {output.path: output for output in outputs}
    for output, mask in itertools.product(outputs, masks):
        if output.shape[:2] == mask.shape and output.error(ours) < math.inf:
            padded = (mask == 0).view(*mask.shape, *[1] * (len(output.shape) - 2))
            where = thinned(padded.expand(output.shape), output.stride)
            excused[output.path] = excused[output.path].excusing(where, ours)
    return list(excused.values())
