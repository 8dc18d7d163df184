"""Checks a `state_dict=` against the model whose weights it replaces."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from offramp.errors import CaptureError
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.collecting import Weights, is_dense
from offramp.snapshot.weights.inventory import EXTRA_STATE, Inventory
from offramp.snapshot.weights.sharding import Shard
from offramp.snapshot.weights.topology import identity

_CONSOLIDATE = (
    "Under FSDP, leave `state_dict=` out and call submit() on every rank. Otherwise gather the "
    "whole weights first (every rank takes part in that), and pass them on rank 0."
)


def check_whole(state: Mapping[str, Any]) -> None:
    """Refuse a dict that is plainly one rank's share, or nothing at all."""
    if not state:
        raise CaptureError(f"The state dict is empty. {_CONSOLIDATE}")
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    if meta := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise CaptureError(
            f"The state dict has no values for {listed(meta)}: they are on the meta device. "
            f"{_CONSOLIDATE}"
        )
    if split := [
        key
        for key, tensor in tensors.items()
        if type(tensor).__name__ in ("DTensor", "ShardedTensor") or key.endswith("_flat_param")
    ]:
        raise CaptureError(f"The state dict has only shards of {listed(split)}. {_CONSOLIDATE}")


def check_not_fragments(state: Mapping[str, Any]) -> None:
    """With no model to compare with, a weight with no elements is the only sign of FSDP1's."""
    if hollow := [
        key
        for key, value in state.items()
        if key.endswith(("weight", "bias")) and getattr(value, "shape", None) == (0,)
    ]:
        raise CaptureError(f"The state dict has only fragments of {listed(hollow)}. {_CONSOLIDATE}")


def replace(inventory: Inventory, state: Mapping[str, Any]) -> Weights:
    """The model's weights, with the values that `state` has for them."""
    own = inventory.state
    given = _align(inventory.model, own, state)
    by_tensor: dict[int, Any] = {}
    for key in own.keys() & given.keys():
        first = by_tensor.setdefault(id(own[key]), given[key])
        if isinstance(own[key], torch.Tensor | Shard) and not _same(first, given[key]):
            raise CaptureError(
                f"The model ties {key} to another weight, but the state dict has different values "
                "for the two. Untie them in the model, or pass a dict in which they agree."
            )
    _check_fit(own, given, by_tensor)

    weights = Weights()
    for key, tensor in own.items():
        if key.endswith(EXTRA_STATE):
            weights.extra_states[key.removesuffix(EXTRA_STATE)] = given[key]
            weights.add(key, given[key])
        else:
            weights.add(key, by_tensor[id(tensor)], like=tensor)
    return weights


def without_wrappers(state: Mapping[str, Any]) -> dict[str, Any]:
    """The dict without the prefixes that are surely a wrapper's, for lack of a model to ask."""
    stripped = {
        ".".join(part for part in key.split(".") if part not in wrappers.PRIVATE_SEGMENTS): value
        for key, value in state.items()
    }
    while (inner := inside(stripped, "module.")) is not None:
        stripped = inner
    return stripped


def listed(keys: Iterable[str], most: int = 6) -> str:
    keys = list(keys)
    return ", ".join(keys[:most]) + (f" and {len(keys) - most} more" if len(keys) > most else "")


def _align(model: nn.Module, own: Collection[str], state: Mapping[str, Any]) -> dict[str, Any]:
    """The dict under the model's own keys, whichever wrappers either of them has."""
    candidates = []
    current: dict[str, Any] | None = dict(state)
    while current is not None:
        for root in (wrappers.inner_module(model), model):
            renamed = ((wrappers.unwrapped_key(root, key), value) for key, value in current.items())
            candidates.append({key: value for key, value in renamed if key is not None})
        current = inside(candidates[-1], "module.") or inside(candidates[-1], "model.")
    return max(candidates, key=lambda candidate: sum(key in own for key in candidate))


def inside(state: Mapping[str, Any], prefix: str) -> dict[str, Any] | None:
    keys = [key for key in state if key != "n_averaged"]  # AveragedModel's own.
    if not keys or not all(key.startswith(prefix) for key in keys):
        return None
    return {key.removeprefix(prefix): state[key] for key in keys}


def _same(first: Any, second: Any) -> bool:
    if first is second or not (is_dense(first) and is_dense(second)):
        return first is second
    return identity(first) == identity(second) or torch.equal(first, second)


def _check_fit(own: Mapping[str, Any], given: Mapping[str, Any], by_tensor: dict[int, Any]) -> None:
    problems = []
    # A tied key may be left out, as safetensors checkpoints do.
    if missing := [
        key
        for key in own
        if key not in given and (key.endswith(EXTRA_STATE) or id(own[key]) not in by_tensor)
    ]:
        problems.append(f"It lacks {listed(missing)}.")
    if unexpected := [key for key in given if key not in own]:
        problems.append(f"The model has no {listed(unexpected)}.")
    if unfit := [
        f"{key} ({_describe(given[key])}, not {_describe(own[key])})"
        for key in own
        if key in given and not key.endswith(EXTRA_STATE) and not _fits(given[key], own[key])
    ]:
        problems.append(f"These differ from the model's: {listed(unfit)}. {_CONSOLIDATE}")
    if problems:
        raise CaptureError(
            f"The state dict does not fit the model. {' '.join(problems)} It must have the keys "
            "and shapes of this model's own `state_dict()`."
        )


def _fits(value: Any, own: Any) -> bool:
    return (
        is_dense(value)
        and tuple(value.shape) == tuple(own.shape)
        and value.dtype.is_floating_point == own.dtype.is_floating_point
    )


def _describe(value: Any) -> str:
    if not isinstance(value, torch.Tensor | Shard):
        return f"a {type(value).__name__}"
    return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
