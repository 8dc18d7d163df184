"""Finds the model's weights among whatever else a checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from offramp.errors import SnapshotError
from offramp.snapshot.weights.inventory import EXTRA_STATE
from offramp.snapshot.weights.replacement import without_wrappers

_NOT_WEIGHTS = re.compile(
    r"(\w+_)?(optimi[sz]er|scheduler|rng)s?(_\w+|\d+)?|callbacks|loops|hyper_param(eter)?s"
    r"|(optim|(lr_)?sched|((grad|amp|loss)_?)?scaler|random)s?(_?(states?|dict|\d+))*",
    re.IGNORECASE,
)
"""Whole names only: an `optimized_model` or an `upscaler` is a model."""
LOSS = re.compile(
    r"((train|val|valid|test|ce|bce)_)?(criterion|criteria|loss|losses|metrics?|acc|accuracy)"
    r"(_?(fn|fct|func|function|\d+))?",
    re.IGNORECASE,
)
"""The names that people give to a loss or a metric."""
_USUAL = ("state_dict", "model", "model_state_dict", "module")
_COUNTERS = ("global_step", "step", "epoch")


def weights(contents: Any, path: Path, key: str | None) -> dict[str, Any]:
    """The one set of weights in `contents`, or the one at the dotted `key`."""
    if isinstance(contents, list | tuple) and any(isinstance(each, Mapping) for each in contents):
        contents = {str(position): each for position, each in enumerate(contents)}
    if not isinstance(contents, Mapping):
        raise SnapshotError(
            f"{path} holds a {type(contents).__name__}, not a state dict. If that is a whole "
            "model, save `model.state_dict()` instead."
        )
    found = dict(_candidates(contents, "")) or _among_counters(contents)
    likely = [at for at in found if not any(map(_NOT_WEIGHTS.fullmatch, at.split(".")))]
    if key is not None:
        if chosen := found.get(key) or _submodule(found, key):
            return dict(chosen)
        raise SnapshotError(
            f"{path} has no weights under {key!r}. Choose with --key: {', '.join(likely or found)}."
        )
    likely = [at for at in likely if not LOSS.fullmatch(at)] or likely
    if len(likely) == 1:
        return dict(found[likely[0]])
    if likely:
        raise SnapshotError(f"{path} is ambiguous. Choose with --key: {', '.join(likely)}.")
    if not contents or any(_is_empty(contents.get(name)) for name in _USUAL):
        raise SnapshotError(
            f"{path} has an empty state dict, as FSDP gives every rank but one. Push the file "
            "that rank 0 saved, or submit the live model from every rank."
        )
    raise SnapshotError(f"{path} has no weights. Its keys: {', '.join(map(str, contents))}.")


def step(contents: Any) -> int | None:
    counters = map(contents.get, _COUNTERS) if isinstance(contents, Mapping) else ()
    return next((counter for counter in counters if type(counter) is int), None)


def _candidates(node: Mapping[Any, Any], at: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    if node and all(_is_entry(key, value) for key, value in node.items()):
        # A dict of a few scalars is a record of metrics, say.
        if not at or any(getattr(value, "ndim", 0) for value in node.values()):
            yield at, node
    elif depth and "param_groups" not in node:  # That is an optimizer, whatever it is called.
        for key, value in node.items():
            if isinstance(value, Mapping):
                yield from _candidates(value, f"{at}.{key}" if at else str(key), depth - 1)


def _among_counters(contents: Mapping[Any, Any]) -> dict[str, Any]:
    """A state dict to which someone added the epoch, say."""
    state = {key: value for key, value in contents.items() if _is_entry(key, value)}
    added = {key: value for key, value in contents.items() if key not in state}
    are_counters = all(
        "." not in str(key) and isinstance(value, int | float | str | None)
        for key, value in added.items()
    )
    return {"": state} if are_counters and any(key.endswith("weight") for key in state) else {}


def _submodule(found: Mapping[str, Mapping[str, Any]], key: str) -> dict[str, Any]:
    """With the key `state_dict.net`, the entries of `state_dict` that begin with `net.`."""
    for at, state in found.items():
        if not at or key.startswith(f"{at}."):
            prefix = f"{key}.".removeprefix(f"{at}.")
            plain = without_wrappers(state) if not prefix.startswith("module.") else state
            if part := {
                k.removeprefix(prefix): v for k, v in plain.items() if k.startswith(prefix)
            }:
                return part
    return {}


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _is_entry(key: Any, value: Any) -> bool:
    return isinstance(key, str) and (isinstance(value, torch.Tensor) or key.endswith(EXTRA_STATE))
