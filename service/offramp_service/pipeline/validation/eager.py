"""Running the model eagerly, before any conversion: is it healthy, and what does it answer?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.nesting import leaves
from offramp.snapshot.options import Options
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.flat import FlatModel, is_output
from offramp_service.pipeline.model.prepare import widened
from offramp_service.pipeline.model.signature import (
    BoundCall,
    Signature,
    check_axes_keys,
    misfit,
    name_outputs,
)
from offramp_service.pipeline.refusal import Refusal
from offramp_service.pipeline.reuse.key import Coverage
from offramp_service.pipeline.validation import health
from offramp_service.pipeline.validation.compare import PRECISION, Tolerance
from offramp_service.pipeline.validation.observe import Observation, address
from offramp_service.pipeline.validation.reference import Probe, Reference, copies
from offramp_service.pipeline.validation.sizes import LARGE, SizePlanner
from offramp_service.pipeline.validation.values import classify

_TRAINER_PRECISION = 5e-3  # GPUs convolve float32 as TF32, with a 10-bit mantissa.
_MOST_REPEATS = 64
_FAR_FUTURE = 10**7


def build_reference(
    flat: FlatModel,
    signature: Signature,
    inputs: Inputs,
    options: Options,
    coverage: Coverage,
    journal: Journal,
) -> Reference:
    given = copies(flat.call.tensors().values())
    state, generators = health.read_state(flat.model), health.random_states()
    arguments = copies(given)
    with (
        health.explaining_failures(flat.method, "the example"),
        Observation() as seen,
        coverage.recording(),
    ):
        by_path = flat.outputs_by_path(*arguments)
    drawn = [name for name, now in health.random_states().items() if now != generators[name]]

    names = name_outputs(list(by_path), options.output_names, list(flat.call.tensors()))
    example = Probe("the example", given, copies(by_path.values()), signature.sizes_of(given), True)
    check_axes_keys(options.dynamic_axes, flat.call, names)
    health.check_weights(flat.model, seen.read, journal.warn)
    health.check_outputs(names, example.outputs)

    precision = max((PRECISION.get(dtype, 0) for dtype in seen.dtypes), default=0)
    templates = [
        classify(spec.name, tensor, seen.table_sizes.get(address(argument)))
        for spec, tensor, argument in zip(signature.inputs, given, arguments, strict=True)
    ]
    planner = SizePlanner(signature, example.sizes, seen.work)
    tolerance = Tolerance(precision, options.atol, options.rtol)
    paths = dict(zip(names, by_path, strict=True))
    reference = Reference(flat, planner, example, templates, paths, tolerance, journal)

    repeat = _Repeat(reference, state, seen.first_draw or " and ".join(drawn))
    coverage.ignore(repeat.check_drift())
    if inputs.expected_outputs is not None:
        _check_expected(reference, inputs.expected_outputs, options)
    for number, (args, kwargs) in enumerate(inputs.check_inputs):
        reference.probes.append(_given_probe(reference, f"check_inputs[{number}]", args, kwargs))
    reference.add_routine_probes()
    repeat.check()  # State such as a running maximum shows only after other inputs.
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


def _given_probe(reference: Reference, name: str, args: Any, kwargs: Any) -> Probe:
    flat = reference.flat
    call = BoundCall.bind(flat.call.parameters, args, kwargs)
    found, wanted = call.tensors(), flat.call.tensors()
    if found.keys() != wanted.keys() or repr(call.constants()) != repr(flat.call.constants()):
        raise Refusal(
            "bad_inputs",
            f"{name} has the tensors {list(found)} and the constants {call.constants()}, and the "
            f"example has {list(wanted)} and {flat.call.constants()}. An artifact takes one kind.",
        )
    tensors = copies(widened(found[key]) for key in wanted)
    if problem := misfit(reference.signature, tensors):
        raise Refusal("bad_inputs", f"In {name}, {problem}. Declare that in dynamic_axes.")
    with health.explaining_failures(flat.method, name):
        outputs = reference.run(tensors)
    return Probe(name, tensors, outputs, reference.signature.sizes_of(tensors), given=True)


def _check_expected(reference: Reference, given: Any, options: Options) -> None:
    """Compare with what the trainer computed, which is the only check of the rebuild itself."""
    expected = {
        steps: torch.as_tensor(leaf)
        for steps, leaf in leaves(given)
        if is_output(leaf) and isinstance(leaf, Tensor | int | float)
    }
    paths, names = reference.output_paths, tuple((name,) for name in reference.output_names)
    for keys in (paths, names):
        if expected and expected.keys() <= set(keys):
            indices = [keys.index(steps) for steps in expected]
            break
    else:
        if len(expected) not in (1, len(paths)):
            raise Refusal(
                "bad_options",
                f"expected_outputs holds {len(expected)} tensors, and the model returns "
                f"{len(paths)}: {', '.join(reference.output_names)}.",
            )
        indices = list(range(len(expected)))
    for index, theirs in zip(indices, expected.values(), strict=True):
        ours = reference.example.outputs[index]
        precision = max(
            _TRAINER_PRECISION,
            reference.tolerance.precision,
            PRECISION.get(torch.bfloat16 if reference.flat.upcast else theirs.dtype, 0),
        )
        tolerance = Tolerance(precision, options.atol, options.rtol)
        difference = tolerance.compare(ours, theirs.cpu().to(ours.dtype))
        if not difference.passes:
            raise Refusal(
                "unexpected_outputs",
                f"In expected_outputs, {reference.output_names[index]!r} {difference.detail} on "
                "the worker. Compute them in eval mode, without autocast, and with the weights "
                "that you submit. If you did, the model was not rebuilt as the trainer had it.",
            )
