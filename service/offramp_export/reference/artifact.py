"""Compares a saved artifact with eager PyTorch, on every probe."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from offramp_export.model.flat import copies
from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.extremes import NanWatch, extremes_of
from offramp_export.reference.language import Closeness
from offramp_export.reference.mismatch import finding, mismatch
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.verdict import Runner, Verdict, is_extreme, judge
from offramp_export.refusal import Refusal

__all__ = ["MORE_PRECISION", "Findings", "Runner", "validate_artifact"]

MORE_PRECISION = "Use float32, or say what is close enough with `accept_reduced`."
_MOST_ELEMENTS = 2**26


@dataclass(frozen=True)
class Findings:
    max_abs_error: float
    tolerance_used: float
    probes: int
    rounding_sensitive_probes: list[str]
    """Those that passed only with the error that ties or rounding cause in PyTorch itself."""
    caveats: list[str]
    """Differences that the user should know of. Each continues a sentence about the file."""
    answers: Mapping[Probe, Tensors] = field(default_factory=dict)
    """What it returned for the user's and the trainer's own inputs, where that matched outright."""
    closeness: Closeness | None = None
    """Of a reduced language model."""


def validate_artifact(
    run: Runner,
    reference: Reference,
    average: AverageTolerance | None = None,
    *,
    checks_axes: bool = True,
) -> Findings:
    """Check that an artifact matches on every probe, and rejects other shapes.

    Args:
        run: The artifact, loaded from its file.
        reference: The probes, with PyTorch's answers.
        average: The tolerance of a format with reduced precision. Such a format is made from a
            file that has passed, and is judged only on values like the example's.
        checks_axes: Whether it can raise, and so must reject sizes outside the declared axes.

    Raises:
        Refusal: It does not.
    """
    probes = list(reference.probes)
    if average:
        probes = [probe for probe in probes if probe.in_range and not is_extreme(reference, probe)]
    else:
        probes += extremes_of(reference).integers
    probes = [probe for probe in probes if reference.signature.allows(probe.sizes)]
    verdicts: dict[Probe, Verdict] = {}
    for probe in probes:
        verdict = judge(run, reference, probe, average or reference.tolerance)
        if verdict.problem and average:
            raise Refusal("precision_lost", f"{finding(probe, verdict.problem)} {MORE_PRECISION}")
        if verdict.problem and not _is_undefined(reference, probe, verdict):
            raise mismatch(run, reference, probes, probe, verdict)
        if verdict.differences and not verdict.problem:
            verdicts[probe] = verdict
    caveats = [*_ties(verdicts), *([] if average else _nan_rule(run, reference, checks_axes))]
    for description, inputs in _forbidden(reference) if checks_axes else ():
        try:
            run(inputs)
        except Exception:
            continue
        raise Refusal("mismatch", f"The artifact answers {description}, which it must reject.")
    differences = [each for verdict in verdicts.values() for each in verdict.differences]
    return Findings(
        max(difference.max_abs_error for difference in differences),
        max(difference.tolerance_used for difference in differences),
        sum(probe in reference.probes for probe in verdicts),
        [probe.name for probe, verdict in verdicts.items() if verdict.sensitive],
        caveats,
        {probe: verdict.answer for probe, verdict in verdicts.items() if verdict.answer},
    )


def _is_undefined(reference: Reference, probe: Probe, verdict: Verdict) -> bool:
    """Whether the model made NaN of an extreme probe, as by 0 / 0, and then an index of that."""
    shows = verdict.output is not None and probe.outputs[verdict.output].isnan().any()
    if shows or not is_extreme(reference, probe):
        return False
    with suppress(Exception), NanWatch() as watch:
        reference.run(probe.inputs)
    return watch.seen and not watch.test


def _ties(verdicts: dict[Probe, Verdict]) -> Iterator[str]:
    for probe, verdict in verdicts.items():
        if probe.given and verdict.ties:
            yield (
                f"differs from PyTorch on {probe.name}, where {verdict.ties} meets ties: it may "
                "pick other elements among equal ones, or order them differently. To fix the "
                "order, use sort(stable=True)."
            )
            return


def _nan_rule(run: Runner, reference: Reference, can_raise: bool) -> Iterator[str]:
    """A file gives NaN just where PyTorch does. Unless the model is meant for it, it may reject."""
    for probe, reason in extremes_of(reference).with_nan:
        if not reference.signature.allows(probe.sizes) or (not reason and _rejects(run, probe)):
            continue
        verdict = judge(run, reference, probe, reference.tolerance)
        if verdict.problem and (reason or can_raise):
            problem = verdict.problem + (f". NaN matters here, since {reason}" if reason else "")
            raise mismatch(run, reference, [probe], probe, replace(verdict, problem=problem))
        if verdict.problem:
            yield (
                f"has no way to reject an input that holds NaN. With {probe.name}, "
                f"{verdict.problem}. If NaN can occur, replace it before the model runs."
            )
            return


def _rejects(run: Runner, probe: Probe) -> bool:
    """By raising, or by answering with nothing but NaN."""
    try:
        return all(output.isnan().all() for output in run(copies(probe.inputs)))
    except Exception:
        return True


def _forbidden(reference: Reference) -> Iterator[tuple[str, Tensors]]:
    """Inputs outside the declared shapes, one for each way of being so."""
    signature, base = reference.signature, reference.base
    shapes = [list(tensor.shape) for tensor in base.inputs]

    def with_size(places: list[tuple[int, int]], size: int) -> Tensors:
        changed = [list(shape) for shape in shapes]
        for index, dim in places:
            changed[index][dim] = size
        return tuple(map(torch.Tensor.new_ones, base.inputs, changed))

    for index, spec in enumerate(signature.inputs):
        fixed = [dim for dim, size in enumerate(spec.shape) if isinstance(size, int)]
        if fixed:
            size = shapes[index][fixed[0]] + 1
            yield (
                f"size {size} on axis {fixed[0]} of {spec.name!r}",
                with_size([(index, fixed[0])], size),
            )
    largest = max(tensor.numel() for tensor in base.inputs)
    for name, axis in signature.axes.items():
        places, step = signature.places(name), axis.multiple_of or 1
        if len(places) > 1:  # A size of 1 would broadcast.
            yield f"two sizes for {name!r}", with_size(places[-1:], 1 + (base.sizes[name] == 1))
        if axis.min is not None and axis.min > 1:
            yield f"{name}={axis.min - 1}", with_size(places, axis.min - 1)
        if axis.max is not None and largest * axis.max <= _MOST_ELEMENTS * base.sizes[name]:
            yield f"{name}={axis.max + step}", with_size(places, axis.max + step)
        if step > 1:
            yield f"{name}={base.sizes[name] + 1}", with_size(places, base.sizes[name] + 1)
