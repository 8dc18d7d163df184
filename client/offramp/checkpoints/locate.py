"""Finds the model's weights among whatever else a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from offramp.errors import SnapshotError
from offramp.snapshot.weights.inventory import EXTRA_STATE

_NOT_WEIGHTS = ("optim", "sched", "scaler", "rng", "random", "callbacks", "loops", "hyper_param")
_USUAL = ("state_dict", "model", "model_state_dict", "module")
_COUNTERS = ("global_step", "step", "epoch")


def weights(contents: Any, path: Path, key: str | None) -> dict[str, Any]:
    """The one set of weights in `contents`, or the one at the dotted `key`."""
    if not isinstance(contents, Mapping):
        raise SnapshotError(
            f"{path} holds a {type(contents).__name__}, not a state dict. If that is a whole "
            "model, save `model.state_dict()` instead."
        )
    found = dict(_candidates(contents, ""))
    if key is None and not found:
        if not contents or any(contents.get(name) == {} for name in _USUAL):
            raise SnapshotError(
                f"{path} has an empty state dict, as FSDP gives every rank but one. Push the file "
                "that rank 0 saved, or submit the live model from every rank."
            )
        raise SnapshotError(f"{path} has no weights. Its keys: {', '.join(map(str, contents))}.")
    if key is None and len(found) == 1:
        (key,) = found
    if key not in found:
        problem = "is ambiguous" if key is None else f"has no weights under {key!r}"
        raise SnapshotError(f"{path} {problem}. Choose with --key: {', '.join(found)}.")
    assert key is not None
    return dict(found[key])


def step(contents: Mapping[str, Any]) -> int | None:
    return next((contents[name] for name in _COUNTERS if type(contents.get(name)) is int), None)


def _candidates(node: Mapping[Any, Any], at: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    if node and all(_is_entry(key, value) for key, value in node.items()):
        # A dict of a few scalars is a record of metrics, say.
        if not at or any(getattr(value, "ndim", 0) for value in node.values()):
            yield at, node
        return
    for key, value in node.items():
        if (
            depth
            and isinstance(value, Mapping)
            and not any(w in str(key).lower() for w in _NOT_WEIGHTS)
        ):
            yield from _candidates(value, f"{at}.{key}" if at else str(key), depth - 1)


def _is_entry(key: Any, value: Any) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE))
