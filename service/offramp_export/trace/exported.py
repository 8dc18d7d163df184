"""torch.export, which also tells at which sizes its graph stops being the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from offramp.snapshot.origin import origin
from offramp_export.internals import idle_moves_skipped, require, symbolic_sizes
from offramp_export.internals.guards import Assumption, assumptions_of
from offramp_export.model.flat import FlatModel, copies
from offramp_export.model.signature import Signature, Tensors
from offramp_export.model.state import State
from offramp_export.progress import log
from offramp_export.refusal import Refusal, TooSlow, frames_of, short_traceback, user_lines
from offramp_export.trace.pace import Pace
from offramp_export.trace.recorder import ReadReplayer
from offramp_export.trace.rewriting import Effects, rewriting
from offramp_export.trace.rewriting.scalars import KnownScalars, settings_of
from offramp_export.trace.rewriting.sizes import SizeIdioms
from offramp_export.trace.tape import Read

_NUMBER_FROM_TENSOR = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


@dataclass(frozen=True)
class Exported:
    program: ExportedProgram
    signature: Signature
    assumptions: Callable[[], list[Assumption]]
    """Decomposing the program can add more."""
    effects: Effects = field(default_factory=Effects)
    """Of rewriting the model's code. A program with kept loops cannot run as it is."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What a format has made of it, and can use again for narrower axes."""

    def computes_on_values(self) -> bool:
        """Whether a number that Python took out of a tensor is used."""
        nodes = self.program.graph.nodes
        return self.effects.kept_values or any(
            n.target in _NUMBER_FROM_TENSOR and n.users for n in nodes
        )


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
    flat: FlatModel,
    signature: Signature,
    inputs: Tensors,
    code: Collection[CodeType],
    answered: Sequence[Read] = (),
    guarded: Collection[Read] = (),
    *,
    is_hurried: bool = False,
) -> Exported:
    """Run torch.export.

    Args:
        flat: The model.
        signature: Its axes, with their bounds.
        inputs: What to export it with.
        code: The functions to rewrite.
        answered: Reads of a trace on these inputs, whose answers the program may keep.
        guarded: Those among them for which it must forbid the other answer.
        is_hurried: Whether to give up if it is slow.

    Raises:
        NeedsValue: Python read another value.
        TooSlow: It gave up.
    """
    settings = settings_of(flat.model)

    def attempt(effects: Effects) -> Exported:
        reads = ReadReplayer(answered, guarded, effects.check_outside_loops)
        modes: list[TorchFunctionMode] = [SizeIdioms(divides=bool(answered))]
        modes += [reads] if answered else []
        modes += [KnownScalars(flat.model, settings)] if settings else []
        modes += [Pace()] if is_hurried else []
        with flat.register_forward_hook(reads.guard) if guarded else nullcontext():
            return replace(_export(flat, signature, inputs, modes), effects=effects)

    with rewriting(flat.model, code) as effects:
        try:
            return attempt(effects)
        except Exception as error:
            if isinstance(error, TooSlow) or not effects.any:
                raise
            log(f"The export with symbolic loops and lengths failed.\n{short_traceback(error)}")
    return attempt(Effects())


def _export(
    flat: FlatModel, signature: Signature, inputs: Tensors, modes: Iterable[TorchFunctionMode]
) -> Exported:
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
            if axis.multiple_of is not None:
                require(first % axis.multiple_of == 0)
        with ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            yield

    try:
        with (
            State(flat.model),
            torch.compiler.set_stance("default"),  # torch.cond is captured by the compiler.
            flat.watched_by(declared_axes),
            symbolic_sizes(),
            idle_moves_skipped(),
            assumptions_of(shapes) as read,
        ):
            program = torch.export.export(
                flat, copies(inputs), dynamic_shapes=(dynamic,), strict=False
            )
    except RuntimeError as error:
        if not isinstance(error, GuardOnDataDependentSymNode) and ".numpy()" not in str(error):
            raise
        frames = [frame for frame in frames_of(error) if origin(frame.filename) != "runtime"]
        where = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-1:]]
        raise NeedsValue(flat.method, where, user_lines(error)) from error
    return Exported(program, signature, lambda: read(program))
