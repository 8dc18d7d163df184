"""The first operator whose result an artifact does not reproduce.

Routes keep no common record of where a node came from, and optimizers merge nodes. So results are
matched by value: an operator's result is reproduced if any value inside the artifact is close to
it. From the wrong output, the search walks back to an operator whose operands all are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from offramp_export.internals import OperatorMode
from offramp_export.internals.widened import as_held
from offramp_export.model.flat import copies
from offramp_export.model.signature import Tensors
from offramp_export.reference.compare import Tolerance, lost_nan
from offramp_export.reference.observe import tensors_in
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import LARGE
from offramp_export.reference.verdict import Runner
from offramp_export.refusal import place

_GLANCE = 64  # Most candidates already differ in this many elements.
_ROUGHLY = Tolerance(0, atol=1e-2, rtol=0.1)
_COPIES = frozenset({"clone", "_unsafe_view"})


@runtime_checkable
class Inspectable(Protocol):
    """A runner that does not compute with PyTorch's operators."""

    def intermediates(self, inputs: Tensors) -> Iterable[Tensor]:
        """Every value that it computes for these inputs."""


@dataclass(frozen=True)
class _Step:
    number: int
    operator: str
    result: Tensor
    operands: list[_Step]


class _Steps(OperatorMode):
    """Records the operators that compute from the inputs. A view or copy counts as its source."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.steps: list[_Step] = []
        self._last_write: dict[int, tuple[Tensor, _Step | None]] = {
            _storage(tensor): (tensor, None) for tensor in inputs
        }

    def writer_of(self, tensor: Tensor) -> _Step | None:
        return self._last_write.get(_storage(tensor), (None, None))[1]

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        read = [t for t in tensors_in((*args, *kwargs.values())) if _storage(t) in self._last_write]
        if read and not getattr(operator, "is_view", False):
            operands = [step for tensor in read if (step := self.writer_of(tensor))]
            for tensor in tensors_in(result):
                step = operands[0] if name in _COPIES and operands else None
                if name not in _COPIES:
                    step = _Step(len(self.steps), f"{name}{place()}", tensor.clone(), operands)
                    self.steps.append(step)
                # Holding the tensor keeps its address from being used again.
                self._last_write[_storage(tensor)] = tensor, step
        return result


def _storage(tensor: Tensor) -> int:
    is_plain = tensor.layout == torch.strided and tensor.numel()
    return as_held(tensor).untyped_storage().data_ptr() if is_plain else id(tensor)


def first_difference(run: Runner, reference: Reference, probe: Probe, output: int) -> str:
    """The operator and its line, as `atan2 (net.py:41)`. Empty if it cannot be told."""
    if reference.planner.cost(probe.sizes) > max(LARGE, min(reference.planner.work, 3 * LARGE)):
        return ""  # Every value of both sides would be held at once.
    by_size = defaultdict(list)
    for value in _intermediates(run, copies(probe.inputs)):
        by_size[value.numel()].append(value)
    tolerance = reference.tolerance

    def is_reproduced(step: _Step) -> bool:
        result = torch.view_as_real(step.result) if step.result.is_complex() else step.result
        return any(_is_close(tolerance, result, value) for value in by_size[result.numel()])

    eager = _Steps(probe.inputs)
    with eager:
        outputs = reference.run(probe.inputs)
    culprit, suspects = "", [step] if (step := eager.writer_of(outputs[output])) else []
    # The latest operand first: an earlier one is more often a mask that was folded away.
    while step := next((s for s in suspects if not is_reproduced(s)), None):
        culprit, suspects = step.operator, sorted(step.operands, key=lambda s: -s.number)
    return culprit


def _intermediates(run: Runner, inputs: Tensors) -> Iterable[Tensor]:
    if isinstance(run, Inspectable):
        return run.intermediates(inputs)
    with _Steps(inputs) as artifact:
        run(inputs)
    return [step.result for step in artifact.steps]


def _is_close(tolerance: Tolerance, expected: Tensor, value: Tensor) -> bool:
    value = torch.view_as_real(value) if value.is_complex() else value
    if (
        value.is_floating_point() != expected.is_floating_point()
        or value.numel() != expected.numel()
    ):
        return False
    ours, theirs = expected.flatten(), value.flatten().to(expected.dtype)
    if not _ROUGHLY.compare(ours[:_GLANCE], theirs[:_GLANCE]).passes:
        return False
    theirs = theirs.view(expected.shape)
    return tolerance.compare(expected, theirs).passes and not lost_nan(expected, theirs)
