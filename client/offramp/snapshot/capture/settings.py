"""A model's code and settings, in a form that shows when they have changed. It is never sent."""

from __future__ import annotations

import enum
import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from offramp.snapshot.capture.reach import Reach

Key = tuple[Hashable, Any]
"""An object of the model, and the name of one of its values if code has to mention that."""
Values = dict[Key, Any]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, CodeType})
_NAMED = type, enum.Enum, np.number
_SEQUENCES = frozenset({tuple, list, set, frozenset, torch.Size})
_IGNORED = frozenset({"training", "_parameters", "_buffers", "_non_persistent_buffers_set"})
_STRUCTURE = frozenset(vars(nn.Module()))
_LONGEST = 256


@dataclass(frozen=True)
class ModelSettings:
    groups: tuple[Values, ...]
    reach: Reach

    def changes(self, earlier: ModelSettings) -> set[Key]:
        """Those that the exported method may read."""
        if self.groups == earlier.groups:
            return set()
        ours, theirs = (
            {key: value for group in each.groups for key, value in group.items()}
            for each in (self, earlier)
        )
        changed = (key for key in ours | theirs if ours.get(key, self) != theirs.get(key, self))
        return {
            (owner, name)
            for owner, name in changed
            if not isinstance(name, str) or name in _STRUCTURE or self.reach.needs(name)
        }


class SettingsRecorder:
    """Takes note of the state of each object that a pickler sends."""

    def __init__(self) -> None:
        self.values: Values = {}
        self._counts: Counter[Any] = Counter()

    def note(self, owner: Any, state: Any) -> None:
        if isinstance(owner, nn.Module):
            key: Hashable = id(owner)
            self.values[key, None] = type(owner)
        else:  # It may exist only for the pickler, so it goes by its kind and its turn.
            kind = _summary(owner)
            self._counts[kind] += 1
            key = kind, self._counts[kind]
        for index, part in enumerate(state if type(state) is tuple else [state]):
            if type(part) is not dict:
                self.values[key, index] = _summary(part)
                continue
            is_global = type(owner) is FunctionType  # Only the globals that it mentions are sent.
            for name, value in part.items():
                if name not in _IGNORED:
                    self.values[key, (name,) if is_global else name] = _summary(value)


def variables() -> Values:
    return {(None, name): value for name, value in os.environ.items()}


def _summary(value: Any, depth: int = 3) -> Any:
    """Equal for equal values. Of tensors and other objects, only the type counts here."""
    if (kind := type(value)) in _PLAIN or issubclass(kind, _NAMED):
        return value
    if kind is FunctionType:
        return value.__code__
    if not (kind in _SEQUENCES or issubclass(kind, dict)):
        return kind
    if len(value) > _LONGEST or not depth:
        return len(value)
    items = tuple(value) if kind in _SEQUENCES else (*dict.keys(value), *dict.values(value))
    depth -= kind is not tuple
    return tuple(item if type(item) in _PLAIN else _summary(item, depth) for item in items)
