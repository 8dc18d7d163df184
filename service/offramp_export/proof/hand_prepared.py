"""Applies the user's `prepare=`, and finds out what the trainer's outputs still prove then."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from offramp_export.model.flat import FlatModel
from offramp_export.model.state import State
from offramp_export.reference.reference import Reference, copies
from offramp_export.refusal import Refusal, refusal_for

BOTH = "The files match the trainer's outputs, which `prepare` does not change."
IN_TWO_STEPS = (
    "Before `prepare`, the worker's model matched the trainer's outputs. The files match that "
    "model after `prepare`, which computes something else."
)
ONLY_FILES = (
    "The files match the worker's model after `prepare`. It was not compared with the trainer's."
)


def applied(prepare: Callable[[nn.Module], Any], model: nn.Module) -> nn.Module:
    try:
        result = prepare(model)
    except Exception as error:
        raise refusal_for(error, "bad_options", "`prepare`") from error
    if result is not None and not isinstance(result, nn.Module):
        raise Refusal(
            "bad_options",
            f"`prepare` returns a {type(result).__name__}. Return a module, or nothing.",
        )
    return (model if result is None else result).eval()


def is_unchanged(before: Reference, model: nn.Module) -> bool:
    """Whether the model still gives the outputs that it gave for the example."""
    flat, example = before.flat, before.example
    after = FlatModel(model, flat.method, flat.call, flat.positional, flat.upcast)
    try:
        with State(model):
            found = after.outputs_by_path(*copies(example.inputs))
        pairs = zip(example.outputs, found.values(), strict=True)
        is_same = all(before.tolerance.compare(*pair).passes for pair in pairs)
        return is_same and tuple(found) == before.output_paths
    except Exception:
        return False
