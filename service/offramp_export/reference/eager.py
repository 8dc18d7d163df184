"""Running the model eagerly, before any conversion: is it healthy, and what does it answer?"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.nesting import Steps
from offramp.snapshot.options import Options
from offramp_export.cache.key import Coverage
from offramp_export.journal import Journal
from offramp_export.model.flat import FlatModel
from offramp_export.model.prepare import widened
from offramp_export.model.signature import (
    BoundCall,
    Signature,
    Tensors,
    check_axes_keys,
    misfit,
    name_outputs,
)
from offramp_export.reference import health
from offramp_export.reference.compare import PRECISION, Tolerance
from offramp_export.reference.observe import Observation, address
from offramp_export.reference.reference import Probe, Reference, copies
from offramp_export.reference.sizes import LARGE, SizePlanner
from offramp_export.reference.values import Template, classify
from offramp_export.refusal import Refusal

_MOST_REPEATS = 64
_FAR_FUTURE = 10**7


@dataclass(frozen=True)
class FirstCall:
    """The model's first run of its example, and what could be seen of it."""

    flat: FlatModel
    inputs: Tensors
    outputs: dict[Steps, Tensor]
    templates: list[Template]
    unread: set[int]
    """The positions of the inputs that no operator took."""
    seen: Observation
    state_before: dict[str, health.Slot]
    draws: str
    """What it drew random numbers from, if it did."""


def first_call(
    flat: FlatModel, observers: Sequence[AbstractContextManager[object]], journal: Journal
) -> FirstCall:
    given = copies(flat.call.tensors().values())
    state, generators = health.read_state(flat.model), health.random_states()
    arguments = copies(given)
    with (
        health.explaining_failures(flat.method, "the example"),
        Observation() as seen,
        ExitStack() as stack,
    ):
        for observer in observers:
            stack.enter_context(observer)
        by_path = flat.outputs_by_path(*arguments)
    drawn = [name for name, now in health.random_states().items() if now != generators[name]]
    health.check_weights(flat.model, seen.read, journal.warn)
    templates = [
        classify(name, tensor, seen.table_sizes.get(address(argument)))
        for name, tensor, argument in zip(flat.call.tensors(), given, arguments, strict=True)
    ]
    unread = {index for index, tensor in enumerate(arguments) if address(tensor) not in seen.read}
    outputs = dict(zip(by_path, copies(by_path.values()), strict=True))
    draws = seen.first_draw or " and ".join(drawn)
    return FirstCall(flat, given, outputs, templates, unread, seen, state, draws)


def build_reference(
    first: FirstCall,
    signature: Signature,
    inputs: Inputs,
    options: Options,
    coverage: Coverage,
    journal: Journal,
) -> Reference:
    flat = first.flat
    chosen = options.output_names or tuple(flat.kept.values()) or None
    names = name_outputs(list(first.outputs), chosen, list(flat.call.tensors()))
    sizes = signature.sizes_of(first.inputs)
    example = Probe("the example", first.inputs, tuple(first.outputs.values()), sizes, given=True)
    check_axes_keys(options.dynamic_axes, flat.call, names)
    health.check_outputs(names, example.outputs)

    precision = max((PRECISION.get(dtype, 0) for dtype in first.seen.dtypes), default=0)
    planner = SizePlanner(signature, example.sizes, first.seen.work)
    tolerance = Tolerance(precision, options.atol, options.rtol)
    paths = dict(zip(names, first.outputs, strict=True))
    reference = Reference(flat, planner, example, first.templates, paths, tolerance, journal)

    repeat = _Repeat(reference, first.state_before, first.draws)
    coverage.ignore(repeat.check_drift())
    for number, (args, kwargs) in enumerate(inputs.check_inputs):
        reference.probes.append(_given_probe(reference, f"check_inputs[{number}]", args, kwargs))
    # State such as a running maximum shows only after other inputs.
    reference.check_state = repeat.check
    reference.probe_values()
    repeat.check()
    return reference


class _Repeat:
    """Runs one input repeatedly, to find randomness and state that changes the result."""

    def __init__(self, reference: Reference, state: dict[str, health.Slot], draws: str) -> None:
        self._reference = reference
        self._flat = reference.flat
        self._first_state = state
        self._draws = draws

    def check(self, suspects: Sequence[str] = ()) -> None:
        probe = self._reference.base
        with health.explaining_failures(self._flat.method, f"a second call with {probe.name}"):
            again = self._reference.run(probe.inputs)
        tolerance = Tolerance(self._reference.tolerance.precision)
        if len(again) == len(probe.outputs) and all(
            tolerance.compare(*pair).passes for pair in zip(probe.outputs, again, strict=True)
        ):
            return
        if self._draws and not suspects:
            raise health.not_deterministic(self._flat.method, self._draws)
        changed = suspects or list(health.changes(self._first_state, self._state()))
        if not changed:
            source = "a generator of its own or the clock, or keeps state outside the model"
            raise health.not_deterministic(self._flat.method, source)
        raise health.stateful(self._flat.method, changed)

    def _state(self) -> dict[str, health.Slot]:
        return health.read_state(self._flat.model)

    def check_drift(self) -> list[health.Slot]:
        """Look at what changes with every call. Returns what does so harmlessly."""
        before = self._state()
        self.check()
        drifting = health.changes(before, self._state())
        if buffers := [name for name, slot in drifting.items() if slot.is_buffer]:
            raise health.stateful(self._flat.method, buffers)
        for name, slot in drifting.items():
            if type(slot.value) in (int, float, Tensor):  # A counter may matter only much later.
                slot.holder[slot.key] = slot.value + _FAR_FUTURE
                self.check([name])
                slot.holder[slot.key] = slot.value
        if self._draws:
            # A draw need not affect the result (layer drop), and one that does may come out the
            # same twice. So repeat as often as the cost allows.
            cost = self._reference.planner.cost(self._reference.base.sizes)
            for _ in range(int(min(max(LARGE / (cost + 1), 2), _MOST_REPEATS))):
                self.check()
        return list(drifting.values())


def tensors_like_example(flat: FlatModel, args: Any, kwargs: Any) -> Tensors | None:
    """A call's tensors in the example's order. None unless it has the same ones and constants."""
    with suppress(Refusal):
        call = BoundCall.bind(flat.call.parameters, args, kwargs)
        found, wanted = call.tensors(), flat.call.tensors()
        if found.keys() == wanted.keys() and _constants(call) == _constants(flat.call):
            return copies(widened(found[key]) for key in wanted)
    return None


def _constants(call: BoundCall) -> dict[str, str]:
    """None is what an argument that is left out usually is."""
    return {name: repr(value) for name, value in call.constants().items() if value is not None}


def _given_probe(reference: Reference, name: str, args: Any, kwargs: Any) -> Probe:
    flat = reference.flat
    call = BoundCall.bind(flat.call.parameters, args, kwargs)
    if (tensors := tensors_like_example(flat, args, kwargs)) is None:
        raise Refusal(
            "bad_inputs",
            f"{name} has the tensors {list(call.tensors())} and the constants {call.constants()}, "
            f"and the example has {list(flat.call.tensors())} and {flat.call.constants()}. An "
            "artifact takes one kind.",
        )
    if problem := misfit(reference.signature, tensors):
        raise Refusal("bad_inputs", f"In {name}, {problem}. Declare that in dynamic_axes.")
    with health.explaining_failures(flat.method, name):
        outputs = reference.run(tensors)
    return Probe(name, tensors, outputs, reference.signature.sizes_of(tensors), given=True)
