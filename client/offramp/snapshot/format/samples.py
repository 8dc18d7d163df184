"""Calls that the trainer recorded, with their results, as a snapshot holds them.

Sample N has two files. `sample-N-inputs.safetensors` has the call's tensors by position, and is
apart so that the server already has it when the same batch comes again. `sample-N-outputs...` has
the outputs by position, and the checksums of the weights that produced them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from offramp.errors import SnapshotError
from offramp.snapshot.format.description import Description, Sample
from offramp.snapshot.format.inputs import Call, Inputs
from offramp.snapshot.format.tensors import load_tensors
from offramp.snapshot.nesting import leaves, map_tensors

TF32_BITS = 10
"""A GPU convolves float32 with a mantissa of this many bits, by default."""
_CHECKSUMS = "checksums"


@dataclass(frozen=True, eq=False)
class RecordedCall:
    call: Call
    """With no arguments at all, it stands for the example that the user wrote."""
    sample: Sample = field(default_factory=Sample)
    outputs: Sequence[Tensor] = ()
    """As `thinned` leaves them, one for each of the sample's."""
    checksums: Tensor | None = None
    """Of the weights at the time. None if the ranks have compared them with their shards."""

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for _, leaf in leaves(self.call) if isinstance(leaf, Tensor)]

    @property
    def is_only_loss(self) -> bool:
        """Then it says nothing of what the model gives without its labels."""
        others = (each for each in self.sample.outputs if each.shape and "loss" not in each.path)
        return bool(self.sample.labels) and not any(others)

    def blank_call(self) -> Call:
        blank: Call = map_tensors(self.call, lambda _: torch.empty(0, device="cpu"))
        return blank

    def inputs_only(self) -> RecordedCall:
        return RecordedCall(self.call, msgspec.structs.replace(self.sample, outputs=()))

    def first_rows(self, count: int) -> RecordedCall:
        """The call on a smaller batch, with the rows of its outputs that should not change."""
        batch = batch_size(self.tensors)
        call = map_tensors(self.call, lambda t: t[:count] if t.shape[:1] == (batch,) else t)
        kept = [
            (msgspec.structs.replace(output, shape=(count, *output.shape[1:])), values[:count])
            for output, values in zip(self.sample.outputs, self.outputs, strict=True)
            if output.shape[:1] == (batch,)
        ]
        described = tuple(output for output, _ in kept)
        sample = msgspec.structs.replace(self.sample, outputs=described, is_shortened=True)
        return RecordedCall(call, sample, [values for _, values in kept], self.checksums)


def batch_size(tensors: Sequence[Tensor]) -> int:
    return next((len(tensor) for tensor in tensors if tensor.dim()), 0)


def mantissa_bits(dtypes: Iterable[object]) -> int:
    """Of the coarsest that is computed in."""
    reals = (d for d in dtypes if isinstance(d, torch.dtype) and d.is_floating_point)
    epsilon = max(torch.finfo(d).eps for d in (torch.float32, *reals) if d.itemsize > 1)
    return round(-math.log2(epsilon))


def thinned(output: Tensor, stride: int) -> Tensor:
    """A matrix with every `stride`th element of each row. Logits can take gigabytes."""
    rows = output.flatten(1) if output.dim() > 1 else output.reshape(output.numel(), 1)
    return rows[:, ::stride]


def files(calls: Sequence[RecordedCall]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    for index, recorded in enumerate(calls):
        yield _name(index, "inputs"), {str(n): t for n, t in enumerate(recorded.tensors)}
        if recorded.outputs:
            outputs = {str(n): tensor for n, tensor in enumerate(recorded.outputs)}
            if recorded.checksums is not None:
                outputs[_CHECKSUMS] = recorded.checksums
            yield _name(index, "outputs"), outputs


def read(folder: Path, description: Description, inputs: Inputs) -> list[RecordedCall]:
    try:
        pairs = zip(inputs.recorded, description.samples, strict=True)
        calls = [_read(folder, index, *pair) for index, pair in enumerate(pairs)]
    except (OSError, KeyError, ValueError) as error:
        raise SnapshotError(f"The snapshot's samples are incomplete: {error!r}") from None
    return [call.inputs_only() for call in calls] if description.samples_are_stale else calls


def _read(folder: Path, index: int, blank: Call, sample: Sample) -> RecordedCall:
    inputs = load_tensors(folder / _name(index, "inputs")) if any(blank) else {}
    positions = itertools.count()
    call = map_tensors(blank, lambda _: inputs[str(next(positions))])
    stored = load_tensors(folder / _name(index, "outputs")) if sample.outputs else {}
    outputs = [stored[str(position)] for position in range(len(sample.outputs))]
    return RecordedCall(call, sample, outputs, stored.get(_CHECKSUMS))


def _name(index: int, part: str) -> str:
    return f"sample-{index}-{part}.safetensors"
