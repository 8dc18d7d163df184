"""torch.export, which also tells at which sizes its graph stops being the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from offramp_service.pipeline.internals import Assumption, assumptions_of, require, symbolic_sizes
from offramp_service.pipeline.model.flat import FlatModel
from offramp_service.pipeline.model.signature import Signature, Tensors
from offramp_service.pipeline.refusal import Refusal, frames_of, place, user_lines

_NUMBER_FROM_TENSOR = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    assumptions: Callable[[], list[Assumption]]
    """Decomposing the program can add more."""

    def computes_on_values(self) -> bool:
        """Whether a number that Python took out of a tensor is used."""
        return any(n.target in _NUMBER_FROM_TENSOR and n.users for n in self.program.graph.nodes)


def export(flat: FlatModel, signature: Signature, inputs: Tensors) -> Exported:
    shapes = [spec.shape for spec in signature.inputs]
    # With AUTO, a size that the model depends on is recorded as an assumption and not an error.
    dynamic = tuple(
        {dim: Dim.AUTO for dim, size in enumerate(shape) if isinstance(size, str)}
        for shape in shapes
    )

    @contextmanager
    def declared_axes(tensors: Tensors) -> Iterator[None]:
        for name, axis in signature.axes.items():
            first, *others = (tensors[index].shape[dim] for index, dim in signature.places(name))
            for other in others:
                require(other == first)
            if axis.min is not None:
                require(first >= axis.min)
            if axis.max is not None:
                require(first <= axis.max)
        yield

    try:
        with (
            torch.compiler.set_stance("default"),  # torch.cond is captured by the compiler.
            flat.watched_by(declared_axes),
            symbolic_sizes(),
            assumptions_of(shapes) as read,
        ):
            program = torch.export.export(flat, inputs, dynamic_shapes=(dynamic,), strict=False)
    except RuntimeError as error:
        if not isinstance(error, GuardOnDataDependentSymNode) and ".numpy()" not in str(error):
            raise
        raise value_dependent(flat.method, place(frames_of(error)), user_lines(error)) from error
    return Exported(program, lambda: read(program))


def value_dependent(method: str, where: str, lines: str) -> Refusal:
    return Refusal(
        "value_dependent_branch",
        f"{method}() branches on a tensor's value{where}, or computes with it in Python, and an "
        "export would record the example's side of this data-dependent control flow only. Use "
        "torch.where or torch.cond there, or make the model one that torch.jit.script compiles.",
        lines,
    )
