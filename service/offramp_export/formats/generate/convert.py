"""One step as an ONNX graph without weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from offramp.snapshot.options import GENERATE
from offramp_export.formats.generate import steps
from offramp_export.formats.generate.trials import longest
from offramp_export.formats.onnx.convert import translated, without_weights
from offramp_export.formats.onnx.finish import finish
from offramp_export.formats.onnx.graph import Graph
from offramp_export.internals import require, symbolic_sizes
from offramp_export.internals.guards import Assumption, assumptions_of
from offramp_export.model.signature import Signature
from offramp_export.model.state import State
from offramp_export.model.tensors import named_tensors
from offramp_export.refusal import Refusal, frames_of, place, user_lines
from offramp_export.runtimes.decoding import LENGTH, PAST, TOTAL

_MOST_CHECKED = 2**15


def convert(step: steps.Step, opset: int | None) -> tuple[Graph, list[int]]:
    """The graph, and the lengths at which something that it assumes stops being true."""
    example = tuple(
        torch.ones(spec.shape_at(steps.TRACED), dtype=spec.dtype) for spec in step.inputs
    )
    shapes = [spec.shape for spec in step.inputs]
    dynamic = tuple(
        {d: Dim.AUTO for d, n in enumerate(shape) if isinstance(n, str)} for shape in shapes
    )
    try:
        with (
            State(step.model),
            step.register_forward_pre_hook(_tie_axes),
            torch.compiler.set_stance("default"),
            symbolic_sizes(),
            assumptions_of(shapes) as read,
        ):
            program = torch.export.export(step, example, dynamic_shapes=(dynamic,), strict=False)
    except GuardOnDataDependentSymNode as error:
        raise Refusal(
            "value_dependent_branch",
            f"The model branches on a tensor's value{place(frames_of(error))}, as dynamic RoPE "
            f"does on its positions, and {GENERATE} cannot keep that.",
            user_lines(error),
        ) from None
    model = translated(program, opset)
    turns = sorted(set(_turns(read(program), longest(step.model) or _MOST_CHECKED)))
    model = without_weights(model, named_tensors(step.model))
    # The axes get no checks in the graph: each would copy the cache at every step.
    return finish(model, Signature(tuple(step.inputs), {}), step.outputs, opset), turns


def _tie_axes(step: steps.Step, tensors: Sequence[torch.Tensor]) -> None:
    sizes: dict[str, int] = {}
    for spec, tensor in zip(step.inputs, tensors, strict=True):
        for axis, size in zip(spec.shape, tensor.shape, strict=True):
            if isinstance(axis, str):
                require(sizes.setdefault(axis, size) == size)
    if TOTAL in sizes:
        require(sizes[TOTAL] == sizes[PAST] + sizes[LENGTH])


def _turns(assumptions: Sequence[Assumption], most: int) -> Iterator[int]:
    def sizes(total: int) -> dict[str, int]:
        return steps.TRACED | {TOTAL: total, PAST: total - steps.TRACED[LENGTH]}

    for assumption in assumptions:
        if assumption.in_python and assumption.axes & {PAST, TOTAL}:
            totals = range(steps.TRACED[TOTAL], min(most, 2**18) + 1)
            turn = next((total for total in totals if not assumption.holds(sizes(total))), None)
            if turn and turn > _MOST_CHECKED:
                raise Refusal(
                    "size_dependent_branch",
                    f"The model takes another path from {turn} positions on{assumption.where}, "
                    "which is too long to check.",
                )
            yield from [turn] if turn else []
