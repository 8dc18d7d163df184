"""Takes stock of a live model, in one walk over its modules, or in none if nothing has changed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from offramp.snapshot.memo import per_class
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.sharding import Shard, Shards
from offramp.snapshot.weights.topology import Topology

EXTRA_STATE = "_extra_state"


@dataclass(frozen=True)
class Inventory:
    model: nn.Module
    """As it was submitted, with its wrappers."""
    modules: dict[str, nn.Module]
    """All but the wrappers, by the prefix of their keys."""
    shards: Shards
    state: dict[str, Any]
    """The state dict as PyTorch makes it by default, with a `Shard` for each sharded tensor."""
    customizes_state: bool
    """Whether hooks or overrides may make the model's own `state_dict()` differ from `state`."""
    earlier: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """By key, copies of this rank's tensors to export in place of their present values."""
    topology: Topology | None = None
    """For a model without shards, if one can be taken."""

    @staticmethod
    def of(model: nn.Module) -> Inventory:
        topology = Topology.of(model)
        if topology and topology.notes.inventory and not (shards := Shards(model, ())):
            modules, state = map(topology.fill, topology.notes.inventory)
            return Inventory(
                model, modules, shards, state, customizes_state=False, topology=topology
            )
        inventory = Inventory._walk(model)
        if topology is None or inventory.shards:
            return inventory
        of_modules, of_state = topology.places(inventory.modules), topology.places(inventory.state)
        has_extra_state = any(map(_has_extra_state, set(map(type, inventory.modules.values()))))
        if of_modules and of_state and not (inventory.customizes_state or has_extra_state):
            topology.notes.inventory = of_modules, of_state
        return replace(inventory, topology=topology)

    @staticmethod
    def _walk(model: nn.Module) -> Inventory:
        found = list(wrappers.walk(model))
        shards = Shards(model, (layer for _, layers in found for layer in layers))
        state: dict[str, Any] = {}
        customizes_state = False
        for prefix, (*_, module) in found:
            for name, parameter in shards.parameters(module).items():
                if parameter is not None:
                    state[prefix + name] = parameter
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    state[prefix + name] = shards.of(buffer)
            if _has_extra_state(type(module)):
                state[prefix + EXTRA_STATE] = module.get_extra_state()
            customizes_state = customizes_state or _customizes_state(module)
        modules = {prefix: layers[-1] for prefix, layers in found}
        return Inventory(model, modules, shards, state, customizes_state)

    @property
    def is_plain(self) -> bool:
        """Whether the state is dense tensors that follow from the topology, with no code run."""
        return self.topology is not None and self.topology.notes.inventory is not None

    @property
    def has_shards(self) -> bool:
        """Whether any tensor is held in another form than the snapshot's, even on one rank."""
        return Shard in map(type, self.state.values())

    @property
    def is_sharded(self) -> bool:
        """Whether other ranks hold parts of the weights that this rank lacks."""
        values = self.state.values() if self.has_shards else ()
        return any(isinstance(value, Shard) and value.distributed for value in values)


@per_class
def _has_extra_state(cls: type) -> bool:
    return not issubclass(cls, torch.jit.ScriptModule) and _overrides(cls, "get_extra_state")


def _customizes_state(module: nn.Module) -> bool:
    has_hooks = bool(module._state_dict_hooks or module._state_dict_pre_hooks)
    return has_hooks or _saves_its_own_way(type(module))


@per_class
def _saves_its_own_way(cls: type) -> bool:
    return _overrides(cls, "state_dict") or _overrides(cls, "_save_to_state_dict")


def _overrides(cls: type, method: str) -> bool:
    return getattr(cls, method) is not getattr(nn.Module, method)
