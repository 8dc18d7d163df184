"""Makes a part's reference for one choice of axes, with each of its calls among the probes.

A call that the axes shut out still counts: its values are cut or repeated to sizes that the files
take. So no narrower axis can hide a wrong answer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from offramp.snapshot.format.samples import batch_size
from offramp_export.evidence.calls import PlannedCall
from offramp_export.model.signature import Signature, Tensors, declare, misfit, nearest
from offramp_export.plan.choices import Choice
from offramp_export.plan.part import Part
from offramp_export.reference.eager import build_reference
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.sizes import WIDE
from offramp_export.refusal import Refusal

_MOST_PIECES = 16


@dataclass(frozen=True)
class ProbedCall:
    call: PlannedCall
    whole: Probe | None = None
    """None if the files have other inputs."""
    pieces: Sequence[Probe] = ()
    """If the axes shut it out, its values at sizes that they allow."""
    rows: int = 0
    """How many of its rows give the same outputs in those pieces."""
    is_users_choice: bool = False
    """Whether it is the user's own axes that shut it out."""

    def joined(self, outputs: Sequence[Tensors]) -> Tensors:
        """The outputs of those rows, from the pieces' own."""
        return tuple(torch.cat(parts)[: self.rows] for parts in zip(*outputs, strict=True))


def probe(part: Part, choice: Choice) -> tuple[Reference, list[ProbedCall]]:
    first = part.first
    signature = declare(first.flat.call, choice.axes)
    reference = build_reference(first, signature, part.samples)
    calls = [_probed(reference, call, choice) for call in part.calls]
    for inputs in choice.counterexamples:
        if misfit(signature, inputs):
            _add_pieces(reference, "an input that wider axes got wrong", inputs, _MOST_PIECES)
    reference.probe_values()
    if choice.traced_at is not None:
        reference.traced = reference.first_accepted([choice.traced_at]) or reference.traced
    return reference, calls


def _probed(reference: Reference, call: PlannedCall, choice: Choice) -> ProbedCall:
    if (inputs := call.tensors) is None:
        return ProbedCall(call)
    example, signature = reference.example, reference.signature
    pairs = zip(inputs, example.inputs, strict=True)
    if all((a.shape, a.dtype) == (b.shape, b.dtype) and a.equal(b) for a, b in pairs):
        return ProbedCall(call, example)
    outputs = tuple(call.outputs.values())
    if not (problem := misfit(signature, inputs)):
        whole = Probe(call.name, inputs, outputs, signature.sizes_of(inputs), given=True)
        reference.probes.append(whole)
        return ProbedCall(call, whole)
    if call.is_written and not choice.is_found:
        raise Refusal("bad_inputs", f"In {call.name}, {problem}. Declare that in dynamic_axes.")

    affordable = WIDE // max(reference.planner.work, 1)
    pieces = _add_pieces(reference, call.name, inputs, min(max(affordable, 1), _MOST_PIECES))
    whole = Probe(call.name, inputs, outputs, example.sizes, given=True)
    rows = min(batch_size(inputs), sum(batch_size(piece.inputs) for piece in pieces))
    probed = ProbedCall(call, whole, pieces, rows, not choice.is_found)
    with suppress(Exception):
        joined = zip(outputs, probed.joined([piece.outputs for piece in pieces]), strict=True)
        if all(reference.tolerance.compare(ours[:rows], theirs).passes for ours, theirs in joined):
            return probed
    return replace(probed, rows=0)


def _add_pieces(reference: Reference, name: str, inputs: Tensors, most: int) -> list[Probe]:
    pieces = []
    with suppress(Exception):  # Its ranks may differ, and the model need not take such a piece.
        for number, piece in enumerate(_windows(reference.signature, inputs, most)):
            sizes = reference.signature.sizes_of(piece)
            pieces.append(Probe(f"piece {number} of {name}", piece, reference.run(piece), sizes))
    reference.probes += pieces
    return pieces


def _windows(signature: Signature, inputs: Tensors, most: int) -> Iterator[Tensors]:
    """Stretches of an allowed size, one after the other. The last goes round to the start."""
    sizes = {
        name: nearest(signature.axes[name], size)
        for name, size in signature.sizes_of(inputs).items()
    }
    shapes = [spec.shape_at(sizes) for spec in signature.inputs]
    pairs = [
        list(zip(t.shape, shape, strict=True)) for t, shape in zip(inputs, shapes, strict=True)
    ]
    count = max(math.ceil(size / wanted) for dims in pairs for size, wanted in dims)
    for number in range(min(count, most)):
        window = []
        for tensor, dims in zip(inputs, pairs, strict=True):
            for dim, (size, wanted) in enumerate(dims):
                if size != wanted:
                    tensor = tensor.index_select(
                        dim, (torch.arange(wanted) + number * wanted) % size
                    )
            window.append(tensor)
        if misfit(signature, window) is None:
            yield tuple(window)
