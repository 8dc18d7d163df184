"""Whether an artifact gives PyTorch's answer to one probe."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from offramp_export.model.flat import copies
from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import (
    AverageTolerance,
    Difference,
    Tolerance,
    lost_nan,
    scale_of,
)
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.ties import FollowedTies, Ranker, StableTies
from offramp_export.reference.values import ZEROS
from offramp_export.refusal import Refusal, refusal_for, summary

Runner = Callable[[Tensors], Tensors]

_BLURRED = 0.05  # An error of this share of the scale could hide a real fault.
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Verdict:
    problem: str = ""
    """What is wrong with the answer, if anything."""
    output: int | None = None
    """The output that has the problem."""
    differences: list[Difference] = field(default_factory=list)
    """Empty for a probe on which PyTorch itself is all noise."""
    sensitive: bool = False
    """Whether ties or rounding had to be allowed for."""
    ties: str = ""
    """The operator whose ties had to be, with its line."""
    answer: Tensors | None = None
    """The artifact's outputs, if the user chose the probe and they matched outright."""


def is_extreme(reference: Reference, probe: Probe) -> bool:
    """Whether its values are of a kind that the example need not have shown."""
    return probe.name == ZEROS or probe not in reference.probes


def judge(
    run: Runner,
    reference: Reference,
    probe: Probe,
    tolerance: Tolerance | AverageTolerance,
    loaded: object = None,
) -> Verdict:
    """Run an artifact on a probe, and compare. `loaded` is the artifact, if `run` only wraps it.

    Raises:
        Refusal: Rounding alone changes most of PyTorch's answer to an input that the user gave.
    """
    try:
        outputs = run(copies(probe.inputs))
    except Exception as error:
        return Verdict(f"it raises {summary(error)}")
    if len(outputs) != len(probe.outputs):
        return Verdict(f"it has {len(outputs)} outputs where PyTorch gives {len(probe.outputs)}")
    if isinstance(tolerance, AverageTolerance):
        scales = map(scale_of, reference.example.outputs)
        found = list(map(tolerance.compare, probe.outputs, outputs, scales))
        if reference.accepts is None or any(each.max_abs_error == math.inf for each in found):
            return _verdict(reference, found)
        return Verdict(
            objection(reference.accepts, reference.output_names, outputs, probe.outputs),
            None,
            found,
        )
    if any(tensor.isnan().any() for tensor in probe.inputs) and (
        lost := _lost_nan(reference, probe, outputs)
    ):
        return lost
    found = list(map(tolerance.compare, probe.outputs, outputs))
    if _all_pass(found):
        return Verdict(differences=found, answer=copies(outputs) if probe.given else None)

    expected, ties = _with_ties(loaded or run, reference, probe)
    if ties:
        found = list(map(tolerance.compare, expected, outputs))
    # The user's own tolerances are final, for values like those they were chosen for.
    default = Tolerance(tolerance.precision)
    if not _all_pass(found) and (tolerance == default or is_extreme(reference, probe)):
        found = _allow_for_rounding(reference, probe, expected, outputs, found)
    return replace(_verdict(reference, found), sensitive=True, ties=ties)


def _with_ties(loaded: object, reference: Reference, probe: Probe) -> tuple[Tensors, str]:
    """PyTorch's answer if it breaks ties as the artifact does, and where it met the first."""
    expected, ties = probe.outputs, StableTies()
    with suppress(Exception):
        with ties:
            expected = reference.run(probe.inputs)
        if ties.ranks and isinstance(loaded, Ranker):
            picks = loaded.picks(copies(probe.inputs))
            with (followed := FollowedTies(picks, reference.tolerance)):
                return reference.run(probe.inputs), followed.first
    return expected, ties.first


def objection(
    accepts: Callable[..., Any], names: Sequence[str], actual: Tensors, expected: Tensors
) -> str:
    """What the user's own test has against a reduced file's outputs, if anything."""
    ours, theirs = (dict(zip(names, copies(each), strict=True)) for each in (actual, expected))
    try:
        answer = accepts(ours, theirs)
        if getattr(answer, "dtype", type(answer)) not in (bool, torch.bool):
            raise TypeError(f"it must return True or False, not a {type(answer).__name__}")
        return "" if answer else "`accept_reduced` does not accept its outputs"
    except Exception as error:
        raise refusal_for(error, "bad_options", "`accept_reduced`") from error


def _lost_nan(reference: Reference, probe: Probe, outputs: Tensors) -> Verdict | None:
    """NaN that the model makes has no right answer. NaN that it is given should come through."""
    for index, (name, *pair) in enumerate(
        zip(reference.output_names, probe.outputs, outputs, strict=False)
    ):
        if pair[0].shape == pair[1].shape and (detail := lost_nan(*pair)):
            return Verdict(f"the output {name!r} {detail}", index)
    return None


def _all_pass(found: list[Difference]) -> bool:
    return all(difference.passes for difference in found)


def _verdict(reference: Reference, found: list[Difference]) -> Verdict:
    for index, (name, difference) in enumerate(zip(reference.output_names, found, strict=False)):
        if not difference.passes:
            return Verdict(f"the output {name!r} {difference.detail}", index, found)
    return Verdict("", None, found)


def _allow_for_rounding(
    reference: Reference, probe: Probe, expected: Tensors, outputs: Tensors, found: list[Difference]
) -> list[Difference]:
    """Compare again with slack. Gives nothing for a probe on which PyTorch itself is all noise."""
    try:
        slack = reference.slack(probe)
    except Exception:
        return found
    blurred = [
        allowed > max(_BLURRED * scale_of(output), _NEGLIGIBLE)
        for output, allowed in zip(expected, slack, strict=True)
    ]
    if is_extreme(reference, probe):  # A row of zeros may be all noise beside rows that are not.
        slack = [
            allowed.masked_fill(b, torch.inf) for allowed, b in zip(slack, blurred, strict=True)
        ]
    compare = Tolerance(reference.tolerance.precision).compare
    again = [
        first if first.passes else compare(*rest)
        for first, *rest in zip(found, expected, outputs, slack, strict=True)
    ]
    for index, noisy in enumerate(blurred):
        if found[index].passes or noisy.float().mean() <= 0.5:
            continue
        if probe.given:
            raise Refusal(
                "unstable",
                f"On {probe.name}, rounding in the last digit changes most of the output "
                f"{reference.output_names[index]!r} in PyTorch itself, so no artifact can be told "
                "from a wrong one. If that input is made up, give a real one in its place.",
            )
        if _all_pass(again[:index] + again[index + 1 :]):
            return []
    return again
