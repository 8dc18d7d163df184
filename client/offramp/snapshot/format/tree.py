"""Nested values with tensors in them, as JSON. Unlike a pickle, reading one runs no code.

JSON's own values stand for themselves. Anything else is an object with one key, which begins with
a dollar sign: `{"$tensor": "x"}`, `{"$tuple": [1, 2]}`.
"""

from __future__ import annotations

import base64
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from offramp.errors import CaptureError, SnapshotError

Store = Callable[[torch.Tensor, str], str]
"""Takes a tensor and its dotted path, and returns the key under which it will be found."""


def encode(value: Any, path: str, store: Store) -> Any:
    def at(key: object, item: Any) -> Any:
        return encode(item, f"{path}.{key}" if path else str(key), store)

    match value:
        case np.generic():
            return encode(value.item(), path, store)
        case None | bool():
            return value
        case str():
            return str.__str__(value)
        case int():
            return int(value) if abs(value) < 2**63 else {"$int": hex(value)}
        case float():
            return float(value) if math.isfinite(value) else {"$float": str(value)}
        case torch.Tensor() if value.layout is not torch.strided:
            coo = value.detach().to_sparse().coalesce()
            parts = at("indices", coo.indices()), at("values", coo.values())
            return {"$sparse": [*parts, list(coo.shape), str(value.layout).removeprefix("torch.")]}
        case torch.Tensor():
            return {"$tensor": store(value, path)}
        case np.ndarray() if value.dtype.kind in "biuf":
            return {"$ndarray": store(torch.from_numpy(value.copy()), path)}
        case list():
            return [at(index, item) for index, item in enumerate(value)]
        case tuple() | set() | frozenset():
            tag = "$tuple" if isinstance(value, tuple) else "$set"
            return {tag: [at(index, item) for index, item in enumerate(value)]}
        case Mapping():
            plain = all(type(key) is str and not key.startswith("$") for key in value)
            if plain and not isinstance(value, Counter):
                return {key: at(key, item) for key, item in value.items()}
            tag = "$counter" if isinstance(value, Counter) else "$dict"
            return {tag: [[at("key", key), at(key, item)] for key, item in value.items()]}
        case bytes():
            return {"$bytes": base64.b64encode(value).decode()}
        case torch.dtype():
            return {"$dtype": str(value).removeprefix("torch.")}
        case torch.device():
            return {"$device": str(value)}
        case PurePath():
            return {"$path": str(value)}
    raise CaptureError(
        f"{path} is a {type(value).__qualname__}, which cannot be stored without a pickle. Use "
        "tensors, numbers, strings, and lists, tuples and dicts of those."
    )


def decode(node: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    try:
        return _decode(node, fetch)
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise SnapshotError(f"The snapshot holds a malformed value: {error!r}") from None


def _decode(node: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    decoded = {key: _decode(item, fetch) for key, item in node.items()}
    if not any(key.startswith("$") for key in decoded):
        return decoded
    ((tag, content),) = decoded.items()
    if tag == "$tensor":
        return fetch(content)
    if tag == "$ndarray":
        return fetch(content).numpy()
    return _DECODERS[tag](content)


def _constant(kind: type, name: str) -> Any:
    value = vars(torch)[name]
    if not isinstance(value, kind):
        raise ValueError(f"{name!r} is not a {kind.__name__}")
    return value


def _sparse(content: list[Any]) -> torch.Tensor:
    indices, values, shape, layout = content
    coo = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return coo.to_sparse(layout=_constant(torch.layout, layout))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$sparse": _sparse,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda items: Counter(dict(items)),
    "$bytes": base64.b64decode,
    "$dtype": lambda name: _constant(torch.dtype, name),
    "$device": torch.device,
    "$path": Path,
}
