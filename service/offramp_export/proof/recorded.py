"""Compares the rebuilt model, and then each artifact, with outputs that the trainer recorded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from offramp.snapshot.format.samples import RecordedCall, batch_size, thinned
from offramp.snapshot.nesting import dotted
from offramp_export.model.signature import Tensors
from offramp_export.proof.noise import LowerPrecision, noting_autocast
from offramp_export.reference.compare import AverageTolerance, Tolerance
from offramp_export.reference.reference import Probe, Reference, copies
from offramp_export.refusal import Refusal, some

_MARGIN = 5
"""The trainer's outputs may be this many times as far off as those of a simulated precision."""
_OUTLIERS = 10
"""And one element this many times as far as that again."""
_MOST_SIMULATIONS = 6
_MEANINGLESS = 0.25
_BFLOAT16_BITS, _FLOAT32_BITS = 7, 23


class Differs(Exception):
    """The rebuilt model does not compute what the trainer's did. Its text says where."""


class Inconclusive(Exception):
    """Its text completes the sentence "A recorded call proves nothing, since ..."."""


@dataclass
class Output:
    """One of the trainer's outputs, and how far from it the worker's own may lie."""

    index: int
    name: str
    shape: tuple[int, ...]
    stride: int
    values: Tensor
    allowed: float = 0
    """As RMS, a share of the output's own. For integers, the share of elements."""

    def error(self, outputs: Tensors, of: Tensor | None = None) -> float:
        if len(outputs) <= self.index or tuple(outputs[self.index].shape) != self.shape:
            return math.inf
        expected = self.values if of is None else of
        return AverageTolerance(1).compare(expected, self.kept(outputs)).tolerance_used

    def kept(self, outputs: Tensors) -> Tensor:
        return thinned(outputs[self.index], self.stride)

    def matches(self, outputs: Tensors, tolerance: Tolerance) -> bool:
        if (error := self.error(outputs)) == math.inf:
            return False
        if tolerance.compare(self.values, self.kept(outputs)).passes:
            return True
        if error > self.allowed or not self.values.is_floating_point():
            return error <= self.allowed
        return Tolerance(_OUTLIERS * self.allowed).compare(self.values, self.kept(outputs)).passes


def compare(
    reference: Reference, probe: Probe, recorded: RecordedCall, *, skips_padding: bool
) -> list[Output]:
    """The trainer's outputs for a probe, if the worker's model gives the same.

    `skips_padding` is for a trainer whose attention computes nothing at padded positions.

    Raises:
        Differs: It does not.
        Inconclusive: The trainer's precision or its kernels leave nothing to compare.
    """
    outputs, bits = _paired(reference, probe, recorded), recorded.sample.mantissa_bits
    if not any(output.values.isfinite().any() for output in outputs):
        raise Inconclusive("the trainer's outputs are empty or not finite")

    if skips_padding:
        _excuse_padding(reference, probe, outputs)

    def failing() -> list[Output]:
        return [each for each in outputs if not each.matches(probe.outputs, reference.tolerance)]

    if failing():
        _excuse_fused_attention(reference, probe, failing())
    for seed in range(_MOST_SIMULATIONS):  # A few elements may move little in one, by chance.
        if failing():
            bits = _simulate(reference, probe, failing(), bits, seed)
    for output in failing():
        ours = tuple(probe.outputs[output.index].shape)
        if ours != output.shape and bits < _FLOAT32_BITS and _is_ragged(reference, output):
            raise Inconclusive(f"the size of {output.name!r} depends on values, and so on rounding")
        if ours != output.shape:
            raise Differs(f"{output.name!r} has the shape {list(ours)}, not {list(output.shape)}")
        raise Differs(
            f"{output.name!r} is off by {output.error(probe.outputs):.2%}, and the trainer's "
            f"precision explains at most {output.allowed:.2%}"
        )
    if all(output.allowed > _MEANINGLESS for output in outputs):
        raise Inconclusive("the trainer's precision alone changes most of the result")
    return outputs


def check_artifact(
    reference: Reference,
    probe: Probe,
    outputs: Sequence[Output],
    run: Callable[[Tensors], Tensors],
    average: AverageTolerance | None,
) -> None:
    """An artifact may be as far from the trainer as the worker's model is, and its own error."""
    if not reference.signature.allows(probe.sizes):
        return
    actual = run(copies(probe.inputs))
    own = average.share if average else _OUTLIERS * reference.tolerance.precision
    for output in outputs:
        error = output.error(actual)
        if error <= output.allowed + own or output.matches(actual, reference.tolerance):
            continue
        slack = thinned(
            reference.slack(probe)[output.index].view(*output.shape, -1)[..., 0], output.stride
        )
        if (
            error < math.inf
            and Tolerance(own).compare(output.values, output.kept(actual), slack.flatten()).passes
        ):
            continue
        raise Refusal(
            "precision_lost" if average else "mismatch",
            f"The artifact differs from the trainer on {probe.name}: {output.name!r} is off by "
            f"{error:.2%}.",
        )


def treats_rows_alone(run: Callable[[Tensors], Tensors], tensors: Tensors) -> bool:
    """Whether the first rows of a batch give the same result without the last one."""
    batch = batch_size(tensors)
    fewer = tuple(t[:-1] if t.shape[:1] == (batch,) else t for t in tensors)
    with suppress(Exception):
        pairs = zip(run(tensors), run(fewer), strict=True)
        by_row = [(whole[:-1], part) for whole, part in pairs if whole.shape[:1] == (batch,)]
        return batch > 1 and all(AverageTolerance(1e-2).compare(*pair).passes for pair in by_row)
    return False


def _paired(reference: Reference, probe: Probe, recorded: RecordedCall) -> list[Output]:
    described, paths = recorded.sample.outputs, list(map(dotted, reference.output_paths))
    indices = [paths.index(each.path) if each.path in paths else None for each in described]
    is_selection = bool(reference.flat.kept)
    if len(described) == len(paths) and None in indices and not is_selection:
        # As from `(loss, logits)` to `(logits,)`.
        indices = list(range(len(paths)))
    lacking = [each.path for each, index in zip(described, indices, strict=True) if index is None]
    lacking = [path for path in lacking if not path.startswith("past_key_values")]
    if lacking and not (recorded.sample.had_labels or is_selection):
        raise Differs(f"the outputs {some(lacking)} are missing")
    return [
        Output(
            i, reference.output_names[i], each.shape, each.stride, values.to(probe.outputs[i].dtype)
        )
        for each, values, i in zip(described, recorded.outputs, indices, strict=True)
        if i is not None and i < len(probe.outputs)
    ]


def _simulate(
    reference: Reference, probe: Probe, outputs: Sequence[Output], bits: int, seed: int
) -> int:
    """Allow each output what one run in that precision moves it by. Returns the bits to assume."""
    asked: list[bool] = []
    moved = probe.outputs
    with (
        suppress(Exception),
        noting_autocast(lambda: asked.append(True)),
        LowerPrecision(bits, seed),
    ):
        moved = reference.run(probe.inputs)
    for output in outputs:
        if (ours := probe.outputs[output.index]).shape != output.shape:
            continue
        noise = output.error(moved, of=output.kept(probe.outputs))
        if ours.is_floating_point():
            noise = max(noise, 2.0 ** -(bits + 1))  # The output's own rounding.
        elif bits < _FLOAT32_BITS:  # A near tie may flip in the trainer and in no simulation.
            noise = max(noise, 1 / _MARGIN / max(output.values.numel(), 1))
        output.allowed = max(output.allowed, _MARGIN * noise)
    return min(bits, _BFLOAT16_BITS) if asked else bits


def _excuse_padding(reference: Reference, probe: Probe, outputs: Sequence[Output]) -> None:
    inputs = zip(reference.signature.inputs, probe.inputs, strict=True)
    masks = [t for spec, t in inputs if spec.name.endswith("attention_mask") and t.dim() == 2]
    for output, mask in itertools.product(outputs, masks):
        if output.shape[:2] == mask.shape and output.error(probe.outputs) < math.inf:
            padded = (mask == 0).view(*mask.shape, *[1] * (len(output.shape) - 2))
            padded = thinned(padded.expand(output.shape), output.stride)
            output.values = torch.where(padded, output.kept(probe.outputs), output.values)


def _excuse_fused_attention(reference: Reference, probe: Probe, outputs: Sequence[Output]) -> None:
    """In eval mode, `TransformerEncoder` zeroes padded rows, which no artifact does."""
    if not any(isinstance(m, nn.TransformerEncoder) for m in reference.flat.model.modules()):
        return
    with _fast_path():
        fused = reference.run(probe.inputs)
    for output in outputs:
        if not output.error(fused) < output.error(probe.outputs) < math.inf:
            continue
        ours = output.kept(probe.outputs)
        differs = ~torch.isclose(output.kept(fused), ours, rtol=1e-3, atol=1e-4)
        if differs.float().mean() > 0.95:
            raise Inconclusive(
                "the trainer's TransformerEncoder zeroes padded rows, the artifacts do not, and "
                f"that changes {output.name!r}. Build it with enable_nested_tensor=False, or mask "
                "those rows yourself"
            )
        output.values = torch.where(differs, ours, output.values)


@contextmanager
def _fast_path() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def _is_ragged(reference: Reference, output: Output) -> bool:
    shape = reference.outputs()[output.index].shape
    return any(isinstance(size, str) and size not in reference.signature.axes for size in shape)
