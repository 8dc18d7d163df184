"""torch.export, which also tells at which sizes its graph stops being the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from offramp.snapshot.origin import origin
from offramp_export.internals import require, symbolic_sizes
from offramp_export.internals.guards import Assumption, assumptions_of
from offramp_export.model.flat import FlatModel
from offramp_export.model.signature import Signature, Tensors
from offramp_export.refusal import Refusal, frames_of, user_lines
from offramp_export.trace.recorder import ReadReplayer
from offramp_export.trace.tape import Read

_NUMBER_FROM_TENSOR = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    signature: Signature
    assumptions: Callable[[], list[Assumption]]
    """Decomposing the program can add more."""

    def computes_on_values(self) -> bool:
        """Whether a number that Python took out of a tensor is used."""
        return any(n.target in _NUMBER_FROM_TENSOR and n.users for n in self.program.graph.nodes)


class NeedsValue(Refusal):
    """Python read a tensor's elements, and a graph would keep the example's."""

    def __init__(self, method: str, places: Sequence[str], lines: str, cures: str = "") -> None:
        """`places` read as `net.py:41`. `cures` are those that only some routes have."""
        where = f" ({', '.join(places)})" if places else ""
        super().__init__(
            "value_dependent_branch",
            f"{method}() branches on a tensor's value{where}, or computes with it in Python, and "
            "an export would record the example's side of this data-dependent control flow only. "
            f"Use torch.where or torch.cond there{cures}.",
            lines,
        )
        self.places = places


def export(
    flat: FlatModel, signature: Signature, inputs: Tensors, answered: Sequence[Read] = ()
) -> Exported:
    """Run torch.export.

    Args:
        flat: The model.
        signature: Its axes, with their bounds.
        inputs: What to export it with.
        answered: Reads of a trace on these inputs, whose answers the program may keep.

    Raises:
        NeedsValue: Python read another value.
    """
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
        with ReadReplayer(answered) if answered else nullcontext():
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
        frames = [frame for frame in frames_of(error) if origin(frame.filename) != "runtime"]
        where = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:]]
        raise NeedsValue(flat.method, where, user_lines(error)) from error
    return Exported(program, signature, lambda: read(program))
