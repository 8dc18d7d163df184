"""Operators that only mark a place in an exported program. They have shapes and no kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("offramp", "DEF")


def _marker(schema: str, shapes: Any) -> Any:
    name = _LIBRARY.define(schema)
    torch.library.register_fake(f"offramp::{name}", shapes, lib=_LIBRARY)
    return getattr(torch.ops.offramp, name).default


def _opened(count: Tensor, state: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in (count, *state)]


def _closed(_: Tensor, count: int, state: list[Tensor], steps: list[Tensor]) -> list[Tensor]:
    last = (each.new_empty(each.shape) for each in state)
    return [*last, *(each.new_empty(count, *each.shape) for each in steps)]


open_loop = _marker("open_loop(Tensor count, Tensor[] state) -> Tensor[]", _opened)
"""Gives the number of a turn, and the state as that turn finds it."""

close_loop = _marker(
    "close_loop(Tensor turn, SymInt count, Tensor[] state, Tensor[] steps) -> Tensor[]", _closed
)
"""Gives the state as the last turn left it, and each of `steps` stacked over all turns.

The state may have more tensors than `open_loop` had, which no turn reads from the one before.
"""

forbid = _marker(
    "forbid(Tensor output, Tensor condition, str message) -> Tensor", lambda x, *_: x.clone()
)
"""The file must reject an input for which the condition is true. It gives the output back."""

attended = _marker(
    "attended(Tensor output, Tensor[] given, float scale, float softcap) -> Tensor",
    lambda x, *_: x.clone(),
)
"""Gives back an attention's output. `given` are its queries, keys, values, mask and any sinks."""
