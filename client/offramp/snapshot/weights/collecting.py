"""Lists the weights to send, from a live model or from a state dict. Nothing is copied here."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from offramp.errors import CaptureError
from offramp.snapshot.format import tree
from offramp.snapshot.format.description import Placement
from offramp.snapshot.weights import quantized, repacked, wrappers
from offramp.snapshot.weights.inventory import EXTRA_STATE, Inventory
from offramp.snapshot.weights.sharding import Shard
from offramp.snapshot.weights.topology import identity


@dataclass
class Weights:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    """The keys that training is not expected to change."""
    parameters: set[str] = field(default_factory=set)
    """The keys that only an optimizer is expected to change."""
    ties: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    shards: dict[str, Placement] = field(default_factory=dict)
    keys: dict[int, str] = field(default_factory=dict)
    """By the `id` of a tensor of the model, the key that holds its value."""
    extra_states: dict[str, Any] = field(default_factory=dict)
    """By a module's prefix, what to pass to its `set_extra_state` after the rebuild."""
    _seen: dict[Hashable, str] = field(default_factory=dict)
    _alive: list[Any] = field(default_factory=list)
    """Keeps the tensors of `keys` alive, since Python gives a freed object's id to another."""

    def add(self, key: str, value: Any, like: Any = None) -> None:
        """Add an entry. `like` is the model's own tensor, where `value` replaces that."""
        own = value if like is None else like
        value = quantized.unpacked(value)
        if isinstance(value, Shard) or is_dense(value):
            self._store(value, key)
            self.keys.setdefault(id(own), self.ties.get(key, key))
            self._alive.append(own)
            if _is_parameter(value):
                self.parameters.add(key)
            if is_frozen(own):
                self.frozen.add(key)
        else:
            self.objects[key] = tree.encode(value, key, self._store)

    def split(self, keys: set[str]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """The tensors with these keys, and the others."""
        if not keys:
            return {}, self.tensors
        chosen = {key: tensor for key, tensor in self.tensors.items() if key in keys}
        return chosen, {key: tensor for key, tensor in self.tensors.items() if key not in keys}

    def shards_only(self) -> Weights:
        """What a rank other than 0 sends."""
        tensors = {key: self.tensors[key] for key in self.shards}
        return Weights(tensors, self.frozen, self.parameters, shards=self.shards)

    def _store(self, value: torch.Tensor | Shard, key: str) -> str:
        while key in self.tensors or key in self.ties:
            key += "_"
        data = value.data if isinstance(value, Shard) else value
        check_copyable(data, key)
        first = self._seen.setdefault(
            id(value) if isinstance(value, Shard) else identity(value), key
        )
        if first != key:
            self.ties[key] = first
            return key
        self.tensors[key] = data
        if isinstance(value, Shard):
            self.shards[key] = value.placement
        return key


def of_model(inventory: Inventory) -> Weights:
    """Every entry of the unwrapped model's state dict."""
    topology = inventory.topology if inventory.is_plain else None
    if topology and topology.notes.weights:
        rest, places = topology.notes.weights
        weights: Weights = replace(rest, tensors=topology.fill(places), _alive=topology.members)
    else:
        weights = _collect(inventory)
        if topology and (held := topology.places(weights.tensors)):
            rest = replace(weights, tensors={}, _seen={}, _alive=[])
            topology.notes.weights = rest, held
    for key, tensor in inventory.earlier.items():
        if (stored := weights.keys.get(id(inventory.state.get(key)))) is not None:
            weights.tensors[stored] = tensor
    return weights


def _collect(inventory: Inventory) -> Weights:
    weights = Weights()
    state = inventory.state
    own: dict[int, torch.Tensor] = {}
    if inventory.customizes_state and not inventory.shards:
        # Only `state_dict` knows what such a model stores. Under FSDP it would be a collective.
        wrapped = wrappers.inner_module(inventory.model)
        with repacked.standing_aside(inventory.modules.values()) as own:
            saved = wrapped.state_dict(keep_vars=True)
        renamed = ((wrappers.unwrapped_key(wrapped, key), value) for key, value in saved.items())
        state = {key: value for key, value in renamed if key is not None}
    for key, value in state.items():
        if isinstance(value, Shard) and value.problem:
            raise CaptureError(f"{key} {value.problem}")
        try:
            weights.add(key, value, like=own.get(id(value)))
        except CaptureError:
            # Extra state can be any object. It then reaches the worker with the captured model.
            if not key.endswith(EXTRA_STATE):
                raise
    weights.frozen.update(key for key in state.keys() - inventory.state.keys() if _is_packing(key))
    return weights


def _is_packing(key: str) -> bool:
    """Whether bitsandbytes keeps a quantized weight's scales or tables under this key."""
    return ".weight." in f".{key}" or key.rpartition(".")[2] in ("SCB", "weight_format")


def of_state_dict(state: Mapping[str, Any]) -> Weights:
    weights = Weights()
    for key, value in state.items():
        weights.add(key, value)
    return weights


def is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def check_copyable(tensor: torch.Tensor, name: str) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(
                f"{name} belongs to a lazy module that has not run yet. Call the model once first."
            )
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CaptureError(
                f"{name} is a {type(tensor).__qualname__}, which does not hold its values as a "
                "plain tensor does. Pass plain, whole tensors as `state_dict=`."
            )
    if tensor.is_meta:
        raise CaptureError(
            f"{name} is on the meta device, and so has no values. Pass real tensors as "
            "`state_dict=`."
        )


def is_frozen(value: Any) -> bool:
    return _is_parameter(value) and not value.requires_grad


def _is_parameter(value: Any) -> bool:
    if type(value) is nn.Parameter:  # Its metaclass makes `isinstance` slow.
        return True
    return value.is_parameter if isinstance(value, Shard) else isinstance(value, nn.Parameter)
