"""Fitting a checkpoint's keys to a model's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from offramp.snapshot.weights.wrappers import PRIVATE_SEGMENTS
from offramp_export.refusal import Refusal, some

_PREFIXES = ("module.", "model.")


def without_prefixes(weights: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """Strip as many wrapper prefixes as makes most keys fit. A model may have its own `model.`."""
    keys = [".".join(s for s in key.split(".") if s not in PRIVATE_SEGMENTS) for key in weights]
    readings = [keys]
    while prefix := next((p for p in _PREFIXES if any(key.startswith(p) for key in keys)), None):
        keys = [key.removeprefix(prefix) for key in keys]
        readings.append(keys)
    # `offramp push` cannot tell a model's own prefix from a wrapper's.
    readings += [[f"model.{key}" for key in keys] for keys in readings]
    distinct = [keys for keys in readings if len(set(keys)) == len(keys)] or readings
    best = max(distinct, key=lambda keys: sum(key in wanted for key in keys))
    return dict(zip(best, weights.values(), strict=True))


def other_shapes(given: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: (given[key].shape, tensor.shape)
        for key, tensor in own.items()
        if isinstance(tensor, Tensor) and isinstance(given.get(key), Tensor)
        if not nn.parameter.is_lazy(tensor) and given[key].shape != tensor.shape
    }


def check_fit(
    model: str, missing: Collection[str], unexpected: Collection[str], reshaped: Mapping[str, Any]
) -> None:
    """`reshaped` gives, for a key, its shape in the weights and in the model."""
    problems = []
    if missing:
        problems.append(f"they lack {some(sorted(missing))}")
    if unexpected:
        problems.append(f"the model has no {some(sorted(unexpected))}")
    for key, (theirs, ours) in list(reshaped.items())[:3]:
        problems.append(f"{key!r} has the shape {list(theirs)}, and the model's has {list(ours)}")
    if problems:
        raise Refusal(
            "weights_mismatch",
            f"The weights do not fit {model}: {'; '.join(problems)}. Name the architecture, with "
            "the arguments or the config, that they were trained with.",
        )
