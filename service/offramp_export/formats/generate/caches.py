"""A model's cache as flat tensors: keys and values, and whatever else its layers keep.

Two real caches of different sizes show which tensors there are, and which of their axes grow.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.options import GENERATE
from offramp_export.model.signature import TensorSpec
from offramp_export.refusal import Refusal
from offramp_export.runtimes.decoding import BATCH

SIZES = (1, 2), (2, 3)
"""The batch and the length of those two."""

_PAIR = {"keys": "key", "values": "value"}
_LENGTH = "length"

Place = tuple[int | None, str, Any]
"""A layer, or None for the cache itself; an attribute; and a key if that is a dict or a list."""


@dataclass(frozen=True)
class _Slot:
    place: Place
    name: str
    """What follows `past` in an input's name, and `present` in an output's."""
    dtype: torch.dtype
    shape: tuple[int | str, ...]


class Layout:
    def __init__(self, model: Any, small: Any, large: Any, side: str = "") -> None:
        """`side` tells a decoder's own cache from that of its attention to an encoder."""
        if not isinstance(getattr(small, "layers", None), list):
            raise _unsupported(model, "no cache" if small is None else f"a {type(small).__name__}")
        self._template = small
        ours, theirs = dict(_entries(small)), dict(_entries(large))
        lengths = [length for _, length in SIZES]
        self._counters = [
            place
            for place in ours.keys() & theirs.keys()
            if [_number(each[place]) for each in (ours, theirs)] == lengths
        ]
        self._slots = [
            _slot(model, place, tensor, theirs.get(place), side, ours)
            for place, tensor in ours.items()
            if isinstance(tensor, Tensor) and tensor.dim()
        ]
        if not self._slots:
            raise _unsupported(model, f"an empty {type(small).__name__}")

    @property
    def is_plain(self) -> bool:
        return all(slot.place[1] in _PAIR for slot in self._slots)

    @property
    def grows(self) -> bool:
        return any(_LENGTH in slot.shape for slot in self._slots)

    def inputs(self, length: str) -> list[TensorSpec]:
        return [_spec(slot, _past(slot), length) for slot in self._slots]

    def outputs(self, length: str) -> list[TensorSpec]:
        return [_spec(slot, f"present{slot.name}", length) for slot in self._slots]

    def filled(self, given: Mapping[str, Tensor], past: int, *, slides: bool = False) -> Any:
        """Unless it `slides`, it keeps every position, and the masks alone apply any window."""
        cache = _copy(self._template)
        cache.layers = [_copy(layer) for layer in cache.layers]
        for place in self._counters:
            is_tensor = isinstance(_get(cache, place), Tensor)
            _set(cache, place, torch.scalar_tensor(past, dtype=torch.int64) if is_tensor else past)
        for slot in self._slots:
            tensor, owner = given[_past(slot)], _owner(cache, slot.place)
            if slot.place[1] not in _PAIR:
                tensor = tensor.clone()  # The model writes to it.
            elif slides and getattr(owner, "is_sliding", False):
                tensor = tensor[:, :, 1 - owner.sliding_window :]
            _set(cache, slot.place, tensor)
        for layer in () if slides else cache.layers:
            layer.__class__ = _without_window(type(layer))
        return cache

    def tensors(self, cache: Any) -> dict[str, Tensor]:
        """By the names of the inputs that take them next."""
        return {_past(slot): _get(cache, slot.place) for slot in self._slots}


def cache_in(result: Mapping[str, Any]) -> Any:
    return next((each for each in result.values() if type(each).__name__.endswith("Cache")), None)


def _entries(cache: Any) -> Iterator[tuple[Place, Any]]:
    for index, owner in (*enumerate(cache.layers), (None, cache)):
        for name, value in sorted(vars(owner).items(), key=lambda item: item[0] not in _PAIR):
            if not isinstance(value, dict | list):
                yield (index, name, None), value
            elif value is not cache.layers:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from (((index, name, key), each) for key, each in items)


def _number(value: Any) -> int | None:
    is_count = isinstance(value, Tensor) and not value.dim() and not value.is_floating_point()
    return int(value) if is_count or type(value) is int else None


def _slot(
    model: Any, place: Place, small: Tensor, large: Any, side: str, others: Mapping[Place, Any]
) -> _Slot:
    index, name, key = place
    if name in _PAIR and small.dim() == 4:
        shape = BATCH, small.shape[1], _LENGTH, small.shape[3]
        return _Slot(place, f".{index}.{side}{_PAIR[name]}", small.dtype, shape)
    axes = dict(zip(zip(*SIZES, strict=True), (BATCH, _LENGTH), strict=True))
    pairs = list(zip(small.shape, getattr(large, "shape", ()), strict=False))
    if len(pairs) != small.dim() or any(a != b and (a, b) not in axes for a, b in pairs):
        raise _unsupported(model, f"{name!r}, which follows neither the batch nor the length")
    kind = name.strip("_").removesuffix("_states")
    if kind == "recurrent" and any("mamba" in each or "ssm" in each for each in _settings(model)):
        kind = "ssm"  # As transformers.js names it.
    is_one = sum(other[:2] == place[:2] for other in others) == 1
    steps = (index, None if is_one and index is not None else key)
    suffix = "".join(f".{step}" for step in steps if step is not None)
    return _Slot(place, f"_{kind}{suffix}", small.dtype, tuple(axes.get(p, p[0]) for p in pairs))


def _settings(model: Any) -> list[str]:
    config = model.config.get_text_config(decoder=True)
    return [config.model_type, *vars(config)]


def _past(slot: _Slot) -> str:
    return f"past{'_key_values' * slot.name.startswith('.')}{slot.name}"


def _spec(slot: _Slot, name: str, length: str) -> TensorSpec:
    return TensorSpec(name, slot.dtype, tuple(length if n == _LENGTH else n for n in slot.shape))


def _without_window(kind: type) -> type:
    from transformers import cache_utils

    name = kind.__name__.replace("SlidingWindowAttention", "FullAttention")
    return getattr(cache_utils, name.replace("SlidingWindow", ""), kind)


def _copy(owner: Any) -> Any:
    made = copy.copy(owner)
    for name, value in vars(owner).items():
        if isinstance(value, dict | list):
            setattr(made, name, copy.copy(value))
    return made


def _owner(cache: Any, place: Place) -> Any:
    return cache if place[0] is None else cache.layers[place[0]]


def _get(cache: Any, place: Place) -> Any:
    value = getattr(_owner(cache, place), place[1])
    return value if place[2] is None else value[place[2]]


def _set(cache: Any, place: Place, value: Any) -> None:
    if place[2] is None:
        setattr(_owner(cache, place), place[1], value)
    else:
        getattr(_owner(cache, place), place[1])[place[2]] = value


def _unsupported(model: Any, kept: str) -> Refusal:
    return Refusal(
        "unsupported_cache",
        f"{type(model).__name__} keeps {kept}, and {GENERATE} cannot express that. Ask for 'onnx', "
        "which has no cache.",
    )
