"""The plain layers of a model, pickled once for as long as nothing about them changes.

A plain layer is of a library's class, has no hooks, and holds only immutable values, weights and
other plain layers. Most modules of most models are. The rest is pickled afresh every time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from operator import getitem, itemgetter
from typing import Any

import torch
from torch import nn

from offramp.snapshot.capture import modules
from offramp.snapshot.capture.code import Reduced
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.capture.selection import Reduction, Selector
from offramp.snapshot.capture.settings import Values
from offramp.snapshot.rebuild import makers
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.topology import Topology, names_in, values_in

_IMMUTABLE = frozenset({type(None), bool, int, float, str, torch.dtype})
_LONGEST_TUPLE = 8
_CONTAINERS = frozenset(k for k, v in vars(nn.Module()).items() if isinstance(v, dict | set))


@dataclass(frozen=True)
class PickledLayers:
    pickled: bytes
    """A list of the layers and then their tensors."""
    settings: Values
    layers: list[int]
    """Their positions in the topology."""
    indices: dict[int, int]
    """By the `id` of a layer or a tensor, its place in that list."""
    classes: tuple[type, ...]
    marks: frozenset[str]
    """The names of the tensors' own attributes, which were left out."""
    keys: dict[int, str]
    on_accelerator: bool
    attributes: list[list[Any]]
    constants: list[Any]
    """Keeps the attributes' values alive, since Python gives a freed object's id to another."""

    def fits(self, topology: Topology, weights: Weights, selector: Selector) -> bool:
        return (
            (self.keys, self.on_accelerator) == (weights.keys, selector.on_accelerator)
            and all(map(modules.is_plain_class, self.classes))
            and not any(map(selector.reach.mentioned, self.marks))
            and self.attributes == _attributes(topology.at(self.layers))
        )

    @cached_property
    def _contents(self) -> Reduction:
        return Reduction(makers.unshelved, self.pickled)

    def reduce(self, value: Any) -> Reduced:
        """For a layer or a tensor that `indices` has."""
        return getitem, (self._contents, self.indices[id(value)])


class LayerCache:
    """Keeps the pickle up to date, ever more rarely for a model that is never the same twice."""

    def __init__(self) -> None:
        self._misses = 0

    def get(
        self,
        inventory: Inventory,
        weights: Weights,
        selector: Selector,
        dump: Callable[[list[Any]], tuple[bytes, Values]],
    ) -> PickledLayers | None:
        if (topology := inventory.topology) is None:
            return None
        cached: PickledLayers | None = topology.notes.layers
        if cached and cached.fits(topology, weights, selector):
            self._misses = 0
            return cached
        self._misses += 1
        if self._misses.bit_count() > 1:
            return None
        layers = _plain_layers(inventory.model, topology, weights, selector.reach)
        tensors = {id(tensor): tensor for layer in layers for tensor in _tensors(layer)}
        contents = [*layers, *tensors.values()]
        cached = PickledLayers(
            *dump(contents),
            attributes=_attributes(layers),
            constants=[value for layer in layers for value in _own_values(layer)],
            layers=[topology.positions[id(layer)] for layer in layers],
            indices={id(each): index for index, each in enumerate(contents)},
            classes=tuple(dict.fromkeys(map(type, layers))),
            marks=frozenset(name for tensor in tensors.values() for name in vars(tensor)),
            keys=weights.keys,
            on_accelerator=selector.on_accelerator,
        )
        # The model's own code may have run since that was taken, as it does in `check`.
        if (again := Topology.of(inventory.model)) and again.notes is topology.notes:
            topology.notes.layers = cached
        return cached


def _attributes(layers: list[nn.Module]) -> list[list[Any]]:
    """All that the topology leaves open. Values go by identity, since 1 == 1.0 == True."""
    states = list(map(vars, layers))
    hooks = (list(map(bool, map(itemgetter(name), states))) for name in modules.FORWARD_HOOKS)
    return [*names_in(states), list(map(id, values_in(states))), *hooks]


def _plain_layers(
    model: nn.Module, topology: Topology, weights: Weights, reach: Reach
) -> list[nn.Module]:
    """Among those that a capture is sure to come to. Each is after its children."""
    plain: dict[int, nn.Module] = {}
    ahead, visited = [model], []
    while ahead:
        module = wrappers.inner_module(ahead.pop())
        if modules.keeps_children(type(module)) and not modules.stands_for_kernel(module):
            visited.append(module)
            ahead += _present(module._modules)
    classes = set(filter(modules.is_plain_class, set(map(type, visited))))
    for module in reversed(visited):
        if (
            type(module) in classes
            and id(module) in topology.positions
            and not any(vars(module).get(name, True) for name in modules.FORWARD_HOOKS)
            and all(map(_is_immutable, _own_values(module)))
            and all(id(child) in plain for child in _present(module._modules))
            and all(
                id(tensor) in weights.keys and not any(map(reach.mentioned, vars(tensor)))
                for tensor in _tensors(module)
            )
        ):
            plain[id(module)] = module
    return list(plain.values())


def _own_values(module: nn.Module) -> list[Any]:
    return [value for name, value in vars(module).items() if name not in _CONTAINERS]


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return _present(module._parameters) + _present(module._buffers)


def _present(holder: dict[str, Any]) -> list[Any]:
    return [value for value in holder.values() if value is not None]


def _is_immutable(value: Any) -> bool:
    is_short = type(value) in (tuple, torch.Size) and len(value) <= _LONGEST_TUPLE
    items: Iterable[Any] = value if is_short else [value]
    return _IMMUTABLE.issuperset(map(type, items))
