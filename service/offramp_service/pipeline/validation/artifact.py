"""Compares a saved artifact with eager PyTorch, on every probe."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from offramp_service.pipeline.model.signature import Tensors
from offramp_service.pipeline.refusal import Refusal, summary
from offramp_service.pipeline.validation.compare import AverageTolerance, Difference, scale_of
from offramp_service.pipeline.validation.reference import Probe, Reference, copies

Runner = Callable[[Tensors], Tensors]

_BLURRED = 0.05  # An error of this share of the scale could hide a real fault.
_NEGLIGIBLE = 1e-5
_MOST_ELEMENTS = 2**26


@dataclass(frozen=True)
class Findings:
    max_abs_error: float
    tolerance_used: float
    probes: int
    rounding_sensitive_probes: list[str]
    """Those that passed only with the error that rounding causes in PyTorch itself."""


def validate_artifact(
    run: Runner, reference: Reference, average: AverageTolerance | None = None
) -> Findings:
    """Raise a refusal unless the artifact matches on every probe, and rejects other shapes."""
    differences: list[Difference] = []
    sensitive, counted = [], 0
    for probe in list(reference.probes):
        if not reference.signature.allows(probe.sizes) or (average and not probe.in_range):
            continue
        outputs = _answer(run, reference, probe)
        found = _compare(reference, probe, outputs, average)
        chosen = reference.tolerance.atol is not None or reference.tolerance.rtol is not None
        if not all(d.passes for d in found) and not average and not chosen:
            found = _allow_for_rounding(reference, probe, outputs, found)
            sensitive.append(probe.name)
        for name, difference in zip(reference.output_names, found, strict=False):
            if not difference.passes:
                raise _mismatch(
                    reference, probe, f"the output {name!r} {difference.detail}", average
                )
        differences += found
        counted += bool(found)
    for check in reference.checks:
        check(run, average)
    for description, inputs in _forbidden(reference):
        try:
            run(inputs)
        except Exception:
            continue
        raise Refusal("mismatch", f"The artifact answers {description}, which it must reject.")
    return Findings(
        max(difference.max_abs_error for difference in differences),
        max(difference.tolerance_used for difference in differences),
        counted,
        sensitive,
    )


def _answer(run: Runner, reference: Reference, probe: Probe) -> Tensors:
    try:
        outputs = run(copies(probe.inputs))
    except Exception as error:
        raise _mismatch(reference, probe, f"it raises {summary(error)}") from error
    if len(outputs) != len(probe.outputs):
        problem = f"it has {len(outputs)} outputs where PyTorch gives {len(probe.outputs)}"
        raise _mismatch(reference, probe, problem)
    return outputs


def _compare(
    reference: Reference, probe: Probe, outputs: Tensors, average: AverageTolerance | None
) -> list[Difference]:
    if average is None:
        return list(map(reference.tolerance.compare, probe.outputs, outputs))
    scales = map(scale_of, reference.example.outputs)
    return list(map(average.compare, probe.outputs, outputs, scales))


def _allow_for_rounding(
    reference: Reference, probe: Probe, outputs: Tensors, found: list[Difference]
) -> list[Difference]:
    """Compare again with slack. Gives nothing for a probe on which PyTorch itself is all noise."""
    try:
        slack = reference.slack(probe)
    except Exception:
        return found
    again = list(map(reference.tolerance.compare, probe.outputs, outputs, slack))
    for index, (expected, allowed) in enumerate(zip(probe.outputs, slack, strict=True)):
        blurred = allowed > max(_BLURRED * scale_of(expected), _NEGLIGIBLE)
        if found[index].passes or blurred.float().mean() <= 0.5:
            continue
        if probe.given:
            raise Refusal(
                "unstable",
                f"On {probe.name}, rounding in the last digit changes most of the output "
                f"{reference.output_names[index]!r} in PyTorch itself, so no artifact can be told "
                "from a wrong one. Use a real input as the example, or set atol and rtol.",
            )
        if all(difference.passes for other, difference in enumerate(again) if other != index):
            return []
    return again


def _mismatch(
    reference: Reference, probe: Probe, problem: str, average: AverageTolerance | None = None
) -> Refusal:
    occasion = probe.name if probe.given else f"the probe '{probe.name}'"
    finding = f"The artifact differs from PyTorch on {occasion}: {problem}."
    if average:
        return Refusal("precision_lost", f"{finding} The model needs more precision: use 'onnx'.")
    for boundary in reference.boundaries:
        size = probe.sizes[boundary.axis]
        if (
            size >= boundary.outside
            if boundary.outside > boundary.inside
            else size <= boundary.outside
        ):
            return Refusal(
                "size_dependent_branch",
                f"{reference.flat.method}() has control flow that depends on the size of "
                f"{boundary.axis!r}{boundary.where}, and the exported branch ends at size "
                f"{boundary.inside}. {finding} Bound the axis or leave it fixed in dynamic_axes, "
                "or make the model one that torch.jit.script compiles.",
            )
    if probe.sizes != reference.base.sizes and probe is not reference.example:
        advice = (
            "The export may have fixed a size: use x.shape[i] rather than int() or len(), or "
            "bound the axis or leave it fixed in dynamic_axes."
        )
    else:
        advice = (
            "An operator was translated wrongly, or Python code computed on a tensor's values. "
            "If an error of this size is acceptable, set atol and rtol."
        )
    return Refusal("mismatch", f"{finding} {advice}")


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
