"""The refusal for a wrong answer: what differs, where it starts, and what would cure it.

A cure is offered only after the probes have shown that it works.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import asdict

from offramp.snapshot.options import Axis
from offramp_export.model.flat import copies
from offramp_export.model.signature import Sizes
from offramp_export.reference.compare import Tolerance, scale_of
from offramp_export.reference.culprit import first_difference
from offramp_export.reference.narrowing import is_fixed, limits
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import Boundary
from offramp_export.reference.verdict import Runner, Verdict, judge
from offramp_export.refusal import Refusal, some

_CLEARLY = 10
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

    text, given = finding(probe, verdict.problem), reference.example.sizes
    # If the example's own sizes fail, no limit on an axis helps.
    later = probes[probes.index(probe) + 1 :]
    wrong_at = [] if probe.sizes == given else _wrong_sizes(run, reference, probe, later)
    limiting = _limiting(limits(wrong_at, reference.boundaries, given, list(given)))
    if boundary := next((each for each in reference.boundaries if _is_past(each, probe)), None):
        ends = f"ends at size {boundary.inside}"
        ends = f"holds for multiples of {boundary.step}" if boundary.step else ends
        code, cures, text = (
            "size_dependent_branch",
            limiting,
            f"{reference.flat.method}() has control flow that depends on the size of "
            f"{boundary.axis!r}{boundary.where}, and the exported branch {ends}. {text}",
        )
    else:
        culprit = ""
        if verdict.output is not None:
            with suppress(Exception):  # The mismatch stands without it.
                culprit = first_difference(run, reference, probe, verdict.output)
        text += f" The first operator whose result differs is {culprit}." if culprit else ""
        # A real call's values can come at any size.
        code, cures = "mismatch", [] if probe.given else limiting
        cures += ["compute that step another way"] if culprit else []
        if verdict.output is not None:
            cures += _loosening(reference, [probe, *probes], passes)
    return Refusal(code, text + _offer(cures), inputs=[probe.inputs], wrong_at=wrong_at)


def _wrong_sizes(
    run: Runner, reference: Reference, first: Probe, later: list[Probe]
) -> list[Sizes]:
    """At a glance. A smaller error shows in the next round, where rounding is allowed for."""
    coarse = Tolerance(_CLEARLY * reference.tolerance.precision)

    def is_wrong(probe: Probe) -> bool:
        try:
            found = map(coarse.compare, probe.outputs, run(copies(probe.inputs)))
            return not all(difference.passes for difference in found)
        except Exception:
            return True

    passed = (reference.example.sizes, reference.base.sizes, first.sizes)
    others = {tuple(each.sizes.values()): each for each in later if each.sizes not in passed}
    return [first.sizes, *(each.sizes for each in others.values() if is_wrong(each))]


def _offer(cures: list[str]) -> str:
    return f" To export it, {', or '.join(cures)}." if cures else ""


def _is_past(boundary: Boundary, probe: Probe) -> bool:
    size = probe.sizes[boundary.axis]
    if boundary.step:
        return size % boundary.step != 0
    return (
        size >= boundary.outside if boundary.outside > boundary.inside else size <= boundary.outside
    )


def _limiting(axes: Mapping[str, Axis] | None) -> list[str]:
    """As a cure."""
    steps = []
    for axis in (axes or {}).values():
        given = (f"{key}={size}" for key, size in asdict(axis).items() if type(size) is int)
        steps += (
            []
            if is_fixed(axis)
            else [f"bound the axis with Axis({axis.name!r}, {', '.join(given)})"]
        )
    if fixed := [axis.name for axis in (axes or {}).values() if is_fixed(axis)]:
        steps.append(f"leave {some(fixed)} out of dynamic_axes")
    return [" and ".join(steps)] if steps else []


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
