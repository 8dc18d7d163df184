"""Makes up the calls that `offramp verify` replays. Only a file's ports decide what they hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace

from offramp_export.formats.base import Format
from offramp_export.made_up import Answer, Check, Recipe
from offramp_export.model.signature import Sizes, Tensors, TensorSpec, nearest
from offramp_export.reference.artifact import Runner
from offramp_export.refusal import Refusal

MADE_UP = "a made-up input"
_LENGTHS = 8, 32, 224
_OF_A_PROVIDER = 5e-3
"""A GPU multiplies float32 in ten bits of mantissa, unless it is told otherwise."""
_MEANINGLESS = 0.5
_FEW_ELEMENTS, _MOST_ELEMENTS = 2**16, 2**26


class _Contradiction(Exception):
    pass


@dataclass(frozen=True)
class Subject:
    file: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[str]
    sizes: Sequence[Sizes]
    """To try in turn."""
    pytorch: Callable[[Tensors], Tensors]
    run: Runner
    objection: Callable[[Tensors], str] = lambda inputs: ""
    """What is wrong with the file's answer to these inputs, if it has to be exact."""


def of_one_graph(format: Format, run: Runner) -> Subject:
    reference, signature = format.conversion.reference, format.signature
    rows = {spec.shape[0] for spec in signature.inputs if spec.shape}
    sizes = [
        {name: nearest(axis, 2 if name in rows else n) for name, axis in signature.axes.items()}
        for n in _LENGTHS
    ]
    return Subject(format.file, signature.inputs, reference.output_names, sizes, reference.run, run)


def checks_of(subject: Subject) -> list[Check]:
    """Two, or one if it is large. None if the model takes no such input."""
    for count, recipes in _candidates(subject):
        try:
            seeds = range(2 if count <= _FEW_ELEMENTS else 1)
            return [_answered(subject, Check(subject.file, seed, recipes, {})) for seed in seeds]
        except _Contradiction as error:
            message = f"{subject.file} is wrong on {MADE_UP}: {error}."
            raise Refusal("mismatch", message) from None
        except Exception:  # The model or the file rejects this input.
            continue
    return []


def _inputs_of(check: Check) -> Tensors:
    return tuple(map(torch.from_numpy, check.feed().values()))


def _candidates(subject: Subject) -> Iterator[tuple[int, dict[str, Recipe]]]:
    for sizes in {repr(each): each for each in subject.sizes}.values():
        count = sum(torch.Size(spec.shape_at(sizes)).numel() for spec in subject.inputs)
        for real, whole in (("normal", 50), ("uniform", 2)) if count <= _MOST_ELEMENTS else ():
            yield count, {spec.name: _recipe(spec, sizes, real, whole) for spec in subject.inputs}


def _recipe(spec: TensorSpec, sizes: Sizes, real: str, whole: int) -> Recipe:
    values = real if spec.dtype.is_floating_point else whole
    if "mask" in spec.name or spec.dtype == torch.bool:
        values = "ones"
    elif spec.name == "position_ids":
        values = "positions"
    return Recipe(spec.describe().dtype, spec.shape_at(sizes), values)  # type: ignore[arg-type]


def _answered(subject: Subject, check: Check) -> Check:
    def outputs(function: Callable[[Tensors], Tensors]) -> Mapping[str, torch.Tensor]:
        return dict(zip(subject.outputs, function(_inputs_of(check)), strict=False))

    wanted = outputs(subject.pytorch)
    check = replace(check, outputs={name: Answer.of(t.numpy()) for name, t in wanted.items()})
    error = check.error({name: each.numpy() for name, each in outputs(subject.run).items()})
    if error > _OF_A_PROVIDER and (problem := subject.objection(_inputs_of(check))):
        raise _Contradiction(problem)
    if error > _MEANINGLESS:  # As past the range of a calibration, or where PyTorch gives NaN.
        raise ValueError("such a check could not tell a wrong answer")
    return replace(check, allowed=_OF_A_PROVIDER + 2 * error)
