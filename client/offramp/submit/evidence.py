"""Adds to a request what the trainer has computed, for the worker to compare its files with."""

from __future__ import annotations

import dataclasses

from offramp.snapshot.take import Request
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit.example import run_example
from offramp.submit.watching import Samples


def added(
    request: Request, inventory: Inventory, samples: Samples | None, *, runs_here: bool
) -> Request:
    """With `runs_here`, the example is first run on the live model."""
    inputs, method = request.inputs, request.options.method
    written = (inputs.args, inputs.kwargs) if inputs.args or inputs.kwargs else None
    if samples is None or samples.method != method:
        samples = Samples(method)
    if runs_here and inputs.expected_outputs is None:
        # If it fails here, it fails on the worker too, which explains it better.
        run_example(inventory.model, samples, written, alone=True)
    calls, are_stale = samples.for_snapshot(inventory, has_example=written is not None)
    samples.of_example = None  # The next snapshot may have another example.
    return dataclasses.replace(request, recorded=calls, samples_are_stale=are_stale)
