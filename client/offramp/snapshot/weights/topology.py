"""Tells whether a model has the structure that it had last time, with no Python code per tensor.

While it has, what was worked out from that structure still holds. Such notes name modules and
tensors by their positions, so that they keep none of them alive.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, count, repeat
from operator import attrgetter, is_not, methodcaller, ne
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

_STATE_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")

_Facts = list[list[Any]]


class Places(NamedTuple):
    """A dict whose values are modules or tensors, without those."""

    keys: list[str]
    positions: list[int]


@dataclass
class Notes:
    """What follows from one structure. Each is None until it is worked out, or if it does not."""

    inventory: tuple[Places, Places] | None = None
    """Its modules and its state."""
    weights: tuple[Any, Places] | None = None
    """The `Weights` without their tensors, and those."""
    layers: Any = None


_last: WeakKeyDictionary[nn.Module, tuple[_Facts, Notes]] = WeakKeyDictionary()


class _Unusual(Exception):
    pass


@dataclass(frozen=True)
class Topology:
    members: list[Any]
    """Every module, parameter and buffer."""
    notes: Notes
    """The same object for as long as the structure lasts."""

    @staticmethod
    def of(model: nn.Module) -> Topology | None:
        """None for a model with sharded, sparse or subclassed tensors, or a TorchScript part."""
        try:
            members, facts = _survey(model)
        except _Unusual:
            return None
        known = _last.get(model)
        if known is None or known[0] != facts:
            known = _last[model] = facts, Notes()
        return Topology(members, known[1])

    @cached_property
    def positions(self) -> dict[int, int]:
        """By the `id` of a member."""
        return {id(member): position for position, member in enumerate(self.members)}

    def at(self, positions: Iterable[int]) -> list[Any]:
        return list(map(self.members.__getitem__, positions))

    def places(self, values: Mapping[str, Any]) -> Places | None:
        """None unless all are members."""
        if not self.positions.keys() >= set(map(id, values.values())):
            return None
        return Places(list(values), [self.positions[id(value)] for value in values.values()])

    def fill(self, places: Places) -> dict[str, Any]:
        return dict(zip(places.keys, self.at(places.positions), strict=True))


def names_in(holders: Sequence[Any]) -> _Facts:
    return [list(map(len, holders)), list(chain.from_iterable(holders))]


def values_in(holders: Iterable[Any]) -> Iterable[Any]:
    return chain.from_iterable(map(methodcaller("values"), holders))


def _survey(model: nn.Module) -> tuple[list[Any], _Facts]:
    facts: _Facts = []

    def contents(owners: list[nn.Module], attribute: str) -> list[Any]:
        holders = list(map(attrgetter(attribute), owners))
        if not {dict, OrderedDict} >= set(map(type, holders)):
            raise _Unusual
        values = list(values_in(filter(None, holders)))
        are_set = list(map(is_not, values, repeat(None)))
        facts.extend((*names_in(holders), are_set))
        return list(compress(values, are_set))

    modules, level = [], [model]
    while level:
        modules += level
        level = contents(level, "_modules")
    tensors = contents(modules, "_parameters") + contents(modules, "_buffers")
    if not {Tensor, nn.Parameter} >= set(map(type, tensors)):
        raise _Unusual

    members = modules + tensors
    facts += (list(map(fact, members)) for fact in (id, type))
    facts += (list(map(bool, map(attrgetter(name), modules))) for name in _STATE_HOOKS)
    facts += names_in(list(map(attrgetter("_non_persistent_buffers_set"), modules)))
    facts += names_in(list(map(vars, tensors)))
    facts += (list(map(attrgetter(name), tensors)) for name in ("requires_grad", "is_meta"))
    return members, [*facts, _possible_ties(tensors)]


def _possible_ties(tensors: list[Tensor]) -> list[Any]:
    try:
        addresses = list(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # It is sparse.
        raise _Unusual from None
    counts = Counter(addresses)
    are_shared = map(ne, map(counts.__getitem__, addresses), repeat(1))
    return [(at, identity(tensors[at])) for at in compress(count(), are_shared)]


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are one memory seen one way, as tied entries of a state dict are."""
    if not (address := tensor.data_ptr()):
        return id(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return address, tensor.device, view
