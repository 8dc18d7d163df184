"""One step as an ONNX graph without weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir
import torch

from offramp.snapshot.options import GENERATE, Axis
from offramp_export.cache.key import Coverage
from offramp_export.formats.generate import fusing
from offramp_export.formats.generate.by_token import looped
from offramp_export.formats.generate.steps import Decoder, Step
from offramp_export.formats.generate.trials import Turns, longest
from offramp_export.formats.onnx.convert import translated, without_weights
from offramp_export.formats.onnx.finish import finish
from offramp_export.formats.onnx.graph import Graph
from offramp_export.internals import require
from offramp_export.internals.guards import Assumption
from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import BoundCall, Signature, Sizes, parameters_of
from offramp_export.model.state import State
from offramp_export.model.tensors import named_tensors
from offramp_export.progress import log
from offramp_export.refusal import Refusal, short_traceback
from offramp_export.runtimes.decoding import IMAGES, LENGTH, PAST, TOTAL
from offramp_export.trace.exported import NeedsValue, export

_MOST_CHECKED = {TOTAL: 2**15, LENGTH: 2**12, IMAGES: 2**4}
_MOST_SEARCHED = {TOTAL: 2**18, LENGTH: 2**15, IMAGES: 2**8}


class Converted(NamedTuple):
    plain: Graph
    fused: Graph | None
    turns: Turns
    """The sizes at which something that the graphs assume stops being true."""


def convert(step: Step, opset: int | None, *, upcast: bool, by_token: bool) -> Converted:
    # Whoever names an opset wants its operators alone.
    fuses = type(step) is Decoder and not by_token and opset is None
    fixed = {LENGTH: 1} if by_token and isinstance(step, Decoder) else {}
    example, coverage = step.example(*fixed.values()), Coverage(step)
    specs = [replace(s, shape=tuple(fixed.get(str(n), n) for n in s.shape)) for s in step.inputs]
    names = {size for spec in specs for size in spec.shape if isinstance(size, str)}
    signature = Signature(tuple(specs), {name: Axis(name) for name in sorted(names)})
    call = BoundCall.bind(parameters_of(step, "forward"), example, {})
    flat = FlatModel(step, "forward", call, len(example), upcast)
    with State(step), coverage.recording():
        flat(*example)

    def tie(step: Step, tensors: Sequence[torch.Tensor]) -> None:
        sizes = signature.sizes_of(tensors) | fixed
        require(sizes[TOTAL] == sizes[PAST] + sizes[LENGTH])

    try:
        with (
            step.register_forward_pre_hook(tie) if names >= {PAST, TOTAL} else nullcontext(),
            fusing.marking_attention() if fuses else nullcontext(),
        ):
            exported = export(flat, signature, example, coverage.model_code)
    except NeedsValue as error:
        where = f" ({', '.join(error.places)})" if error.places else ""
        raise Refusal(
            "value_dependent_branch",
            f"The model branches on a tensor's value{where}, as dynamic RoPE does on its "
            f"positions, and {GENERATE} cannot keep that.",
            error.lines,
        ) from error
    model = translated(exported.program, opset)
    most = longest(step.model) or _MOST_CHECKED[TOTAL]
    turns = sorted(set(_turns(exported.assumptions(), signature.sizes_of(example), most)))
    model = without_weights(model, named_tensors(step))
    if by_token and isinstance(step, Decoder):
        looped(model, step.inputs, len(step.leading))

    def finished(model: ir.Model) -> Graph:
        # The axes get no checks in the graph: each would copy the cache at every step.
        return finish(model, Signature(tuple(step.inputs), {}), step.outputs, opset)

    fused, cached = None, sum(spec.name.startswith("past_key_values") for spec in specs)
    try:
        if (faster := fusing.fused(model, cached)) is not None:
            fused = finished(faster)
    except Exception as error:  # The plain graph does not depend on it.
        log(f"{GENERATE}: the attention could not be fused.\n{short_traceback(error)}")
    fusing.unmark(model)
    return Converted(finished(model), fused, turns)


def _turns(
    assumptions: Sequence[Assumption], traced: Sizes, most: int
) -> Iterator[tuple[str, int]]:
    for assumption in (each for each in assumptions if each.in_python):
        for axis in _MOST_CHECKED.keys() & traced.keys():
            moved = [name for name in _moving(axis) if name in traced]
            if assumption.axes.isdisjoint(moved if axis == TOTAL else [axis]):
                continue
            sizes = range(traced[axis], min(most, _MOST_SEARCHED[axis]) + 1)
            at = (_grown(traced, moved, size - traced[axis]) for size in sizes)
            turn = next((each[axis] for each in at if not assumption.holds(each)), None)
            if turn and turn > _MOST_CHECKED[axis]:
                raise Refusal(
                    "size_dependent_branch",
                    f"The model takes another path once {axis!r} reaches {turn}{assumption.where}, "
                    "which is too large to check.",
                )
            yield from [(axis, turn)] if turn else []


def _moving(axis: str) -> tuple[str, ...]:
    return {TOTAL: (TOTAL, PAST), LENGTH: (LENGTH, TOTAL)}.get(axis, (axis,))


def _grown(sizes: Sizes, axes: Sequence[str], more: int) -> Mapping[str, int]:
    return {**sizes, **{axis: sizes[axis] + more for axis in axes}}
