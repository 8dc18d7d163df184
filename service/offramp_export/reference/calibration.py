"""Divides the trainer's samples into those that calibrate a file and those that judge it."""

from __future__ import annotations

import torch

from offramp.snapshot.format.samples import batch_size
from offramp_export.model.signature import Tensors, misfit
from offramp_export.reference.reference import Probe, Reference

_MOST_ROWS = 16
"""Of one batch, for each of the two uses."""


def split_samples(reference: Reference) -> list[Tensors]:
    """Those for calibration, or none if there are too few. The others become probes."""
    signature = reference.signature
    samples = [each for each in reference.samples if misfit(signature, each) is None]
    parts = [part for sample in samples for part in _halves(reference, sample)]
    if len(parts) < 2:
        return []
    for number, inputs in enumerate(parts[1::2]):
        name, sizes = f"held-out sample {number}", signature.sizes_of(inputs)
        reference.probes.append(Probe(name, inputs, reference.run(inputs), sizes))
    return parts[::2]


def _halves(reference: Reference, sample: Tensors) -> list[Tensors]:
    """A batch's even rows and its odd ones, each repeated if the batch has a fixed size."""
    batch = batch_size(sample)
    if batch < 2:
        return [sample]
    halves = []
    for rows in (torch.arange(first, batch, 2) for first in (0, 1)):
        for chosen in (rows[:_MOST_ROWS], rows.repeat(3)[:batch]):
            half = tuple(t[chosen] if t.shape[:1] == (batch,) else t for t in sample)
            if misfit(reference.signature, half) is None:
                halves.append(half)
                break
    return halves
