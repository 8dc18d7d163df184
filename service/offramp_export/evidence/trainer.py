"""Decides whether the worker's model is the trainer's: by this job's calls, or an earlier job's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from offramp_export.evidence import suspects
from offramp_export.evidence.calls import Call, PlannedCall
from offramp_export.evidence.outputs import Comparison, Differs, Expected, Inconclusive
from offramp_export.manifest import Proof
from offramp_export.model.flat import Outputs
from offramp_export.refusal import Refusal
from offramp_export.request import Request

_WAY_OUT = "To export it without that comparison, pass require_proof=False."


@dataclass(frozen=True)
class Comparisons:
    expected: Mapping[str, Sequence[Expected]] = field(default_factory=dict)
    """By its name, the trainer's outputs for each call on which the worker's model gives them."""
    errors: Mapping[str, float] = field(default_factory=dict)
    doubts: Sequence[str] = ()
    """Why the other outputs prove nothing."""
    mismatch: tuple[Call, str] | None = None


@dataclass(frozen=True)
class Agreement:
    findings: Comparisons
    proved_by: str | None
    warnings: Sequence[str]
    why_not: str
    """Why this job's files cannot be compared with the trainer, should they not be."""

    def require(self, proof: Proof) -> None:
        if proof != "trainer" and not self.findings.errors.keys() - self.findings.expected.keys():
            raise Refusal("no_proof", f"require_proof=True, but {self.why_not}.")


def compare(comparison: Comparison, calls: Sequence[tuple[Call, Outputs]]) -> Comparisons:
    """Each call comes with the worker's outputs."""
    expected, errors, doubts = {}, {}, []
    for call, ours in calls:
        if not (call.recorded.outputs and ours):
            continue
        try:
            expected[call.name] = outputs = comparison.of(call, ours)
            errors[call.name] = max(output.error(ours) for output in outputs)
        except Inconclusive as doubt:
            doubts.append(str(doubt))
        except Differs as difference:
            return Comparisons(mismatch=(call, str(difference)))
    return Comparisons(expected, errors, doubts)


def agree(
    comparison: Comparison,
    calls: Sequence[PlannedCall],
    before: Comparisons | None,
    request: Request,
    lookups: suspects.Lookups,
) -> Agreement:
    """`before` is of the model before a `prepare` that changes its outputs, if there is one.

    Raises:
        Refusal: The worker's model is not the trainer's, or nothing shows that it is.
    """
    trainer, config = request.trainer, request.config
    findings = compare(comparison, [(each.call, each.outputs) for each in calls])
    if before is not None:  # Its outputs are no longer those of the files.
        findings = replace(before, expected={})
    if findings.mismatch:
        call, difference = findings.mismatch
        raise _mismatch(call, difference, suspects.of(request, lookups, comparison.is_read))

    why_not = _why_not(findings, request)
    warnings = [f"A call of the trainer's proves nothing, since {d}." for d in findings.doubts]
    if trainer.unrecorded:
        warnings.append(f"A call of the trainer's was not recorded, because {trainer.unrecorded}.")
    # The user's `prepare` may well be the cure for a model whose own outputs are of no use.
    if findings.errors or (before is not None and before.doubts):
        return Agreement(findings, config.job, warnings, why_not)
    if trainer.lineage is not None and config.refuted:
        raise Refusal("trainer_mismatch", config.refuted)
    if trainer.lineage is not None and not config.proved_by:
        raise Refusal(
            "no_proof",
            f"Nothing shows that the worker's model computes what the trainer's does: {why_not}. "
            f"The weights are stored. {_WAY_OUT}",
        )
    warnings += [*trainer.differing_libraries(), *suspects.absent_patches(trainer)]
    return Agreement(findings, config.proved_by or None, warnings, why_not)


def _mismatch(call: Call, difference: str, suspects: str) -> Refusal:
    if call.has_expected_outputs:
        return Refusal(
            "unexpected_outputs",
            f"Against expected_outputs, {difference}. Compute them in eval mode, without autocast, "
            "and with the weights that you submit. If you did, the model was not rebuilt as the "
            f"trainer had it. {suspects}",
        )
    return Refusal(
        "trainer_mismatch",
        f"The worker's model does not compute what the trainer's did: on {call.name}, "
        f"{difference}. {suspects}",
    )


def _why_not(findings: Comparisons, request: Request) -> str:
    lineage, recorded = request.trainer.lineage, request.trainer.recorded
    if findings.doubts:
        return findings.doubts[0]
    if findings.expected:
        return "no recorded call has the example's arguments and fits its axes"
    if lineage and lineage.why_none:
        return lineage.why_none
    if any(call.sample.outputs for call in recorded) or (recorded and not lineage):
        return (
            "the recorded outputs are not those of these weights. Submit right after a "
            "validation, with every module in eval mode"
        )
    if lineage and lineage.witness:
        return (
            f"the trainer sent no outputs with it, and job {lineage.witness}, which had some, has "
            "not been compared. Retry that job and then this one, or submit again"
        )
    return "the trainer sent no outputs. Add `exporter.watch(model)` before you validate"
