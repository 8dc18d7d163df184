"""Compares a saved artifact with eager PyTorch, on every probe."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.extremes import NanWatch, extremes_of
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
        checks_axes: Whether it must reject sizes outside the declared axes.

    Raises:
        Refusal: It does not.
    """
    probes = list(reference.probes)
    if average:
        probes = [probe for probe in probes if probe.in_range and not is_extreme(reference, probe)]
    else:
        probes += extremes_of(reference).large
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
    caveats = [*_ties(verdicts), *([] if average else _nan_rule(run, reference))]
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
    )


def _watch_nan(reference: Reference, probe: Probe) -> NanWatch:
    watch = NanWatch()
    with suppress(Exception), watch:
        reference.run(probe.inputs)
    return watch


def _is_undefined(reference: Reference, probe: Probe, verdict: Verdict) -> bool:
    """Whether the model made NaN of an extreme probe, as by 0 / 0, and then an index of that."""
    shows = verdict.output is not None and probe.outputs[verdict.output].isnan().any()
    if shows or not is_extreme(reference, probe):
        return False
    watch = _watch_nan(reference, probe)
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


def _nan_rule(run: Runner, reference: Reference) -> Iterator[str]:
    """A difference on NaN inputs is a caveat, unless the model is meant to get them."""
    caveat = ""
    for probe, is_given in extremes_of(reference).with_nan:
        if not reference.signature.allows(probe.sizes):
            continue
        verdict = judge(run, reference, probe, reference.tolerance)
        if not verdict.problem:
            continue
        test = _watch_nan(reference, probe).test
        if is_given or test:
            reason = f"the model tests for it with {test}" if test else "the example has it"
            problem = f"{verdict.problem}. NaN matters here, since {reason}"
            raise mismatch(run, reference, [probe], probe, replace(verdict, problem=problem))
        caveat = caveat or (
            f"differs from PyTorch on inputs that hold NaN, and only on those. With {probe.name}, "
            f"{verdict.problem}. If NaN can occur, replace it before the model runs."
        )
    if caveat:
        yield caveat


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
        places = signature.places(name)
        if len(places) > 1:  # A size of 1 would broadcast.
            yield f"two sizes for {name!r}", with_size(places[-1:], 1 + (base.sizes[name] == 1))
        if axis.min is not None and axis.min > 1:
            yield f"{name}={axis.min - 1}", with_size(places, axis.min - 1)
        if axis.max is not None and largest * axis.max <= _MOST_ELEMENTS * base.sizes[name]:
            yield f"{name}={axis.max + 1}", with_size(places, axis.max + 1)
