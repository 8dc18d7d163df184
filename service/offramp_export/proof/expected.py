"""Compares the rebuilt model with the `expected_outputs` that the user computed for the example."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.format.samples import thinned
from offramp.snapshot.nesting import leaves
from offramp.snapshot.options import Options
from offramp_export.model.flat import is_output
from offramp_export.proof.recorded import Output
from offramp_export.reference.compare import PRECISION, Tolerance
from offramp_export.reference.reference import Reference
from offramp_export.refusal import Refusal

_TRAINER_PRECISION = 5e-3  # GPUs convolve float32 as TF32, with a 10-bit mantissa.


def compare(reference: Reference, given: Any, options: Options, suspects: str) -> list[Output]:
    """The given outputs, if the worker's model agrees. `suspects` says why it might not."""
    expected = {
        steps: torch.as_tensor(leaf)
        for steps, leaf in leaves(given)
        if is_output(leaf) and isinstance(leaf, Tensor | int | float)
    }
    paths, names = reference.output_paths, tuple((name,) for name in reference.output_names)
    if reference.flat.kept and expected.keys() & set(paths):
        expected = {steps: tensor for steps, tensor in expected.items() if steps in paths}
    for keys in (paths, names):
        if expected and expected.keys() <= set(keys):
            indices = [keys.index(steps) for steps in expected]
            break
    else:
        if len(expected) not in (1, len(paths)):
            raise Refusal(
                "bad_options",
                f"expected_outputs holds {len(expected)} tensors, and the model returns "
                f"{len(paths)}: {', '.join(reference.output_names)}.",
            )
        indices = list(range(len(expected)))
    outputs = []
    for index, theirs in zip(indices, expected.values(), strict=True):
        ours = reference.example.outputs[index]
        precision = max(
            _TRAINER_PRECISION,
            reference.tolerance.precision,
            PRECISION.get(torch.bfloat16 if reference.flat.upcast else theirs.dtype, 0),
        )
        tolerance = Tolerance(precision, options.atol, options.rtol)
        difference = tolerance.compare(ours, theirs.cpu().to(ours.dtype))
        if not difference.passes:
            raise Refusal(
                "unexpected_outputs",
                f"In expected_outputs, {reference.output_names[index]!r} {difference.detail} on "
                "the worker. Compute them in eval mode, without autocast, and with the weights "
                "that you submit. If you did, the model was not rebuilt as the trainer had it."
                f" {suspects}".rstrip(),
            )
        values, name = thinned(theirs.cpu().to(ours.dtype), 1), reference.output_names[index]
        allowed = max(2 * precision, 2 * (options.rtol or 0))
        outputs.append(Output(index, name, tuple(ours.shape), 1, values, allowed))
    return outputs
