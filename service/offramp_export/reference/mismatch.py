"""The refusal for a wrong answer: what differs, where it starts, and what would cure it.

A cure is offered only after the probes have shown that it works.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from offramp_export.reference.compare import Tolerance, scale_of
from offramp_export.reference.culprit import first_difference
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import Boundary
from offramp_export.reference.verdict import Runner, Verdict, judge
from offramp_export.refusal import Refusal, some

_TOLERABLE = (1e-3, 1e-2)  # Shares of the output's scale. A larger error is a fault.

Passes = Callable[[Iterable[Probe], Tolerance], bool]


def finding(probe: Probe, problem: str) -> str:
    occasion = probe.name if probe.given else f"the probe '{probe.name}'"
    return f"The artifact differs from PyTorch on {occasion}: {problem}."


def mismatch(
    run: Runner, reference: Reference, probes: list[Probe], probe: Probe, verdict: Verdict
) -> Refusal:
    """Explain a verdict on `probe`, which is one of the `probes` that the artifact must match."""

    def passes(chosen: Iterable[Probe], tolerance: Tolerance) -> bool:
        try:
            return not any(judge(run, reference, each, tolerance).problem for each in chosen)
        except Refusal:
            return False

    culprit = ""
    if verdict.output is not None:
        with suppress(Exception):  # The mismatch stands without it.
            culprit = first_difference(run, reference, probe, verdict.output)
    text = finding(probe, verdict.problem)
    text += f" The first operator whose result differs is {culprit}." if culprit else ""
    fixing = _fixing(reference, probes, probe, passes)
    for boundary in reference.boundaries:
        if _is_past(boundary, probe):
            cures = [*_bounding(reference, probes, boundary, passes), *fixing]
            return Refusal(
                "size_dependent_branch",
                f"{reference.flat.method}() has control flow that depends on the size of "
                f"{boundary.axis!r}{boundary.where}, and the exported branch ends at size "
                f"{boundary.inside}. {text}{_offer(cures)}",
                inputs=[probe.inputs],
            )
    cures = [] if probe.given else fixing  # A real call's values can come at any size.
    cures += ["compute that step another way"] if culprit else []
    if verdict.output is not None:
        cures += _loosening(reference, [probe, *probes], passes)
    return Refusal("mismatch", text + _offer(cures), inputs=[probe.inputs])


def _offer(cures: list[str]) -> str:
    return f" To export it, {', or '.join(cures)}." if cures else ""


def _is_past(boundary: Boundary, probe: Probe) -> bool:
    size = probe.sizes[boundary.axis]
    return (
        size >= boundary.outside if boundary.outside > boundary.inside else size <= boundary.outside
    )


def _bounding(
    reference: Reference, probes: list[Probe], boundary: Boundary, passes: Passes
) -> list[str]:
    """A bound helps with a branch. It hides an operator that is wrong at scattered sizes."""
    inside = [probe for probe in probes if not _is_past(boundary, probe)]
    is_branch = boundary.where and not boundary.incidental and not boundary.others
    if is_branch and reference.example in inside and passes(inside, reference.tolerance):
        side = "max" if boundary.outside > boundary.inside else "min"
        return [f"bound the axis with Axis({boundary.axis!r}, {side}={boundary.inside})"]
    return []


def _fixing(reference: Reference, probes: list[Probe], failed: Probe, passes: Passes) -> list[str]:
    """The fewest axes that must keep the example's size."""
    given, base = reference.example.sizes, reference.base.sizes
    moved = [axis for axis, size in given.items() if failed.sizes[axis] not in (size, base[axis])]
    for axes in (*([axis] for axis in moved), list(given)) if moved else ():
        kept = [
            p for p in probes if all(p.sizes[axis] in (given[axis], base[axis]) for axis in axes)
        ]
        if passes(kept, reference.tolerance):
            return [f"leave {some(axes)} out of dynamic_axes"]
    return []


def _loosening(reference: Reference, probes: list[Probe], passes: Passes) -> list[str]:
    precision = reference.tolerance.precision
    if reference.tolerance != Tolerance(precision) and passes(probes, Tolerance(precision)):
        return ["leave atol and rtol unset"]
    scales = [
        scale_of(output) for output in reference.example.outputs if output.is_floating_point()
    ]
    for share in _TOLERABLE if scales else ():
        atol = float(f"{share * min(scales):.1g}")
        if passes(probes, Tolerance(precision, atol, share)):
            return [f"set atol={atol:g} and rtol={share:g} if an error of that size is acceptable"]
    return []
