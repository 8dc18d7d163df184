"""Running the model eagerly, before any conversion: is it healthy, and what does it answer?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.nesting import Steps, dotted
from offramp.snapshot.options import Options
from offramp_export.cache.key import Coverage
from offramp_export.model import quantized
from offramp_export.model.flat import FlatModel, Outputs, copies
from offramp_export.model.signature import Signature, Tensors, check_axes_keys, name_outputs
from offramp_export.model.state import State, Variable
from offramp_export.reference import health
from offramp_export.reference.compare import PRECISION, Tolerance
from offramp_export.reference.observe import Observation, address
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import LARGE, SizePlanner
from offramp_export.reference.values import Template, classify

_MOST_REPEATS = 64
_FAR_FUTURE = 10**7


@dataclass(frozen=True)
class FirstCall:
    """The model's first run of its example, and what could be seen of it."""

    flat: FlatModel
    inputs: Tensors
    outputs: Outputs
    steps: dict[str, Steps]
    """The way to each output, by its name in the files."""
    tolerance: Tolerance
    accept_reduced: Callable[..., Any] | None
    templates: list[Template]
    unread: set[int]
    """The positions of the inputs that no operator took."""
    work: int
    coverage: Coverage
    state_before: State
    draws: str
    """What it drew random numbers from, if it did."""
    warnings: Sequence[str]

    def run(self, inputs: Tensors) -> Outputs:
        """It leaves the model as it was."""
        with State(self.flat.model):
            return _by_path(self.flat.outputs_by_path(*copies(inputs)))


def first_call(
    flat: FlatModel, options: Options, accept_reduced: Callable[..., Any] | None
) -> FirstCall:
    given, coverage = copies(flat.call.tensors().values()), Coverage(flat.model)
    state, generators = State(flat.model), health.random_states()
    arguments = copies(given)
    with (
        health.explaining_failures(flat.method, "the example"),
        Observation() as seen,
        coverage.recording(),
    ):
        outputs = flat.outputs_by_path(*arguments)
    drawn = [name for name, now in health.random_states().items() if now != generators[name]]
    warnings = health.check_weights(flat.model, seen.read)
    chosen = options.output_names or tuple(flat.kept.values()) or None
    names = name_outputs(list(outputs), chosen, list(flat.call.tensors()))
    check_axes_keys(options.dynamic_axes, flat.call, names)
    health.check_outputs(names, tuple(outputs.values()), may_be_infinite=seen.fills_infinity)
    is_quantized = any(isinstance(each, quantized.Linear) for each in flat.model.modules())
    dtypes = seen.dtypes | ({torch.quint8} if is_quantized else set())
    precision = max((PRECISION.get(dtype, 0) for dtype in dtypes), default=0)
    return FirstCall(
        flat,
        given,
        _by_path(outputs),
        dict(zip(names, outputs, strict=True)),
        Tolerance(precision, options.atol, options.rtol),
        accept_reduced,
        [
            classify(name, tensor, seen.table_sizes.get(address(argument)))
            for name, tensor, argument in zip(flat.call.tensors(), given, arguments, strict=True)
        ],
        {index for index, tensor in enumerate(arguments) if address(tensor) not in seen.read},
        seen.work,
        coverage,
        state,
        seen.first_draw or " and ".join(drawn),
        warnings,
    )


def _by_path(outputs: dict[Steps, Tensor]) -> Outputs:
    return dict(zip(map(dotted, outputs), copies(outputs.values()), strict=True))


def build_reference(
    first: FirstCall, signature: Signature, samples: Sequence[Tensors]
) -> Reference:
    """With the example as its only probe. Raises if the model is random or stateful."""
    sizes = signature.sizes_of(first.inputs)
    example = Probe("the example", first.inputs, tuple(first.outputs.values()), sizes, given=True)
    reference = Reference(
        first.flat,
        SizePlanner(signature, sizes, first.work),
        example,
        first.templates,
        first.steps,
        first.tolerance,
        first.accept_reduced,
        samples,
        lambda reference: _check_repeats(first, reference),
    )
    first.coverage.ignore(_check_drift(first, reference))
    return reference


def _check_repeats(first: FirstCall, reference: Reference, suspects: Sequence[str] = ()) -> None:
    """Run one input again, to find randomness and state that changes the result."""
    probe, method = reference.base, first.flat.method
    with health.explaining_failures(method, f"a second call with {probe.name}"):
        again = reference.run(probe.inputs)
    tolerance = Tolerance(reference.tolerance.precision)
    if tolerance.is_close(dict(enumerate(probe.outputs)), dict(enumerate(again))):
        return
    if first.draws and not suspects:
        raise health.not_deterministic(method, first.draws)
    if changed := suspects or [each.name for each in first.state_before.changes()]:
        raise health.stateful(method, changed)
    source = "a generator of its own or the clock, or keeps state outside the model"
    raise health.not_deterministic(method, source)


def _check_drift(first: FirstCall, reference: Reference) -> list[Variable]:
    """Look at what changes with every call. Returns what does so harmlessly."""
    before = State(first.flat.model)
    _check_repeats(first, reference)
    drifting = before.changes()
    if buffers := [each.name for each in drifting if each.is_buffer]:
        raise health.stateful(first.flat.method, buffers)
    for each in drifting:
        # A counter may matter only much later.
        if type(value := each.holder[each.key]) in (int, float, Tensor):
            each.holder[each.key] = value + _FAR_FUTURE
            _check_repeats(first, reference, [each.name])
            each.holder[each.key] = value
    if first.draws:
        # A draw need not affect the result (layer drop), and one that does may come out the same
        # twice. So repeat as often as the cost allows.
        cost = reference.planner.cost(reference.base.sizes)
        for _ in range(int(min(max(LARGE / (cost + 1), 2), _MOST_REPEATS))):
            _check_repeats(first, reference)
    return drifting
