"""The replay: holds a format's finished files, opened as a user would, against every call.

Nothing else decides a file's `proof`. Each call ends as matched, or as left out with its reason,
and one that contradicts the files fails the job.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.nesting import leaves, map_tensors
from offramp_export.evidence.calls import Call, PlannedCall
from offramp_export.evidence.outputs import OUTLIERS, Expected
from offramp_export.formats.attempts import Made
from offramp_export.formats.base import Format
from offramp_export.manifest import CallEntry, Proof
from offramp_export.model.flat import Outputs
from offramp_export.model.signature import Tensors
from offramp_export.plan.inside import intercepted
from offramp_export.plan.part import Part
from offramp_export.plan.probing import ProbedCall
from offramp_export.reference.artifact import MORE_PRECISION
from offramp_export.reference.reference import Probe
from offramp_export.reference.verdict import Runner, judge
from offramp_export.refusal import Refusal, some

Answer = tuple[Tensors, bool]
"""The files' outputs, and whether they differ as far as ties or rounding move PyTorch's."""


@dataclass(frozen=True)
class Replay:
    proof: Proof
    calls: list[CallEntry]
    warnings: list[str]


def replay(
    made: Made, calls: Sequence[ProbedCall], expected: Mapping[str, Sequence[Expected]]
) -> Replay:
    """`expected` has the trainer's outputs for these weights, by the name of their call."""
    # The user's own calls are probes, which need no replay unless the trainer has answered them.
    calls = [each for each in calls if not each.call.is_written or each.call.name in expected]
    format, load = made.format, cache(made.format.load_published)
    known = made.answers if format.stamp() == made.stamp else {}

    def answer(probe: Probe) -> Answer:
        return (known[probe], False) if probe in known else _answer(format, load(), probe)

    entries = [_replay(format, answer, each, expected.get(each.call.name, ())) for each in calls]
    shut_out = [
        each.call.name
        for each in calls
        if each.whole and format.misfit(each.whole.inputs) and not each.is_users_choice
    ]
    warning = f"The files' shapes shut out {some(shut_out)}. `calls` in the manifest says more."
    is_proved = any(entry.against == "trainer" for entry in entries)
    return Replay("trainer" if is_proved else "rebuild", entries, [warning] if shut_out else [])


def weakest(proofs: Iterable[Proof | None]) -> Proof:
    return "trainer" if set(proofs) == {"trainer"} else "rebuild"


def _replay(
    format: Format,
    answer: Callable[[Probe], Answer],
    probed: ProbedCall,
    expected: Sequence[Expected],
) -> CallEntry:
    call, whole = probed.call, probed.whole
    if whole is None:
        return CallEntry(call.name, format.name, "left out", note=call.note)
    if not (misfit := format.misfit(whole.inputs)):
        (outputs, is_sensitive), note = answer(whole), call.note
    elif probed.rows:
        answers = list(map(answer, probed.pieces))
        outputs = probed.joined([outputs for outputs, _ in answers])
        is_sensitive = any(is_sensitive for _, is_sensitive in answers)
        expected = [each.first_rows(probed.rows) for each in expected]
        note = f"{probed.rows} of its rows, in batches of a size that the files take."
    else:
        return CallEntry(
            call.name, format.name, "left out", note=f"Its shapes do not fit: {misfit}."
        )

    by_path = dict(zip(call.outputs, outputs, strict=True))
    entry = _against_trainer(format, call, by_path, expected, is_sensitive=is_sensitive)
    return replace(entry, note=note)


def together(
    whole: Part, made: Mapping[str, tuple[Part, Made]], expected: Mapping[str, Sequence[Expected]]
) -> tuple[list[CallEntry], set[str]]:
    """Replay the whole model's calls with one format's files in the place of these parts.

    Returns the calls, and the parts whose files have thus given the trainer's outputs.
    """
    runners = {name: each.format.load_published() for name, (_, each) in made.items()}
    used: set[str] = set()

    def answer(
        name: str, spoiled: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        part, format = made[name][0], made[name][1].format
        inputs = part.interface.tensors_of(Call(name, RecordedCall((args, kwargs))))
        result = function(*args, **kwargs)  # For its form, and the outputs that the files lack.
        if inputs is None or format.misfit(inputs):
            return result
        used.add(name)
        answers = [_spoiled(each) if name == spoiled else each for each in runners[name](inputs)]
        outputs = dict(zip(part.first.steps.values(), answers, strict=True))
        paths = (steps for steps, leaf in leaves(result) if isinstance(leaf, Tensor))
        return map_tensors(result, lambda tensor: outputs.get(next(paths), tensor))

    def run(call: PlannedCall, spoiled: str = "") -> Outputs:
        with ExitStack() as stack:
            for name, (part, _) in made.items():
                around = partial(answer, name, spoiled)
                stack.enter_context(intercepted(part.prepared.method, around))
            return whole.prepared.method.outputs(call.call.arguments)

    def matters(name: str, call: PlannedCall) -> bool:
        """The model may call a part, and then make nothing of its result."""
        with suppress(Exception):
            outputs = run(call, spoiled=name)
            return not all(
                each.matches(outputs, whole.first.tolerance) for each in expected[call.name]
            )
        return True

    entries, proved = [], set[str]()
    for call in (each for each in whole.calls if each.name in expected):
        used.clear()
        outputs, names = run(call), sorted(used)
        if names:
            entry = _against_trainer(made[names[0]][1].format, call, outputs, expected[call.name])
            entries.append(replace(entry, note=f"Through the parts {some(names)}."))
            proved |= {name for name in names if name not in proved and matters(name, call)}
    return entries, proved


def _spoiled(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.logical_not().to(tensor.dtype)
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + noise.to(tensor.dtype) * (tensor.abs() + 1)


def _against_trainer(
    format: Format,
    call: PlannedCall,
    outputs: Outputs,
    expected: Sequence[Expected],
    *,
    is_sensitive: bool = False,
) -> CallEntry:
    reference = format.conversion.reference
    own = format.tolerance.share if format.tolerance else OUTLIERS * reference.tolerance.precision
    # Where rounding or the user's own test has set the file's error, it has been judged by those.
    is_excused = is_sensitive or (format.tolerance and reference.accepts)
    errors = [output.error(outputs) for output in expected]
    for output, error in zip(expected, errors, strict=True):
        if not (is_excused or output.is_near(outputs, own, reference.tolerance)):
            raise _contradiction(format, call.name, f"{output.name!r} is off by {error:.2%}")
    against: Proof = "trainer" if errors else "rebuild"
    return CallEntry(call.name, format.name, "matched", against, max(errors, default=None))


def _answer(format: Format, run: Runner, probe: Probe) -> Answer:
    answers: list[Tensors] = []

    def answer(inputs: Tensors) -> Tensors:
        answers.append(format.answer(run, inputs, probe.outputs))
        return answers[0]

    reference = format.conversion.reference
    verdict = judge(answer, reference, probe, format.tolerance or reference.tolerance, run)
    if verdict.problem:
        raise _contradiction(format, probe.name, verdict.problem)
    return answers[0], verdict.sensitive


def _contradiction(format: Format, call: str, problem: str) -> Refusal:
    message = f"{format.file} does not repeat {call}: {problem}. {format.lacks()}".strip()
    if format.tolerance:
        return Refusal("precision_lost", f"{message} {MORE_PRECISION}")
    return Refusal("mismatch", message)
