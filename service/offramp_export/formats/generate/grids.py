"""Pictures of any size, packed into one sequence of patches, without a loop over them.

Transformers' helpers walk such a grid in Python, which no graph can. These take their places, and
compute the same for all patches at once. Where a model passes on the bounds of its pictures or
windows, it gets a number for each patch instead, from which attention makes a mask.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_ATTENTION = "offramp_flash"  # With this word in its name, a model leaves the bounds to it.


class _Patches:
    """For each patch, its frame among those of all pictures, and its place in that."""

    def __init__(self, grid: Tensor, count: int, merge: int) -> None:
        frames, areas, index = grid[:, 0], grid[:, 1] * grid[:, 2], torch.arange(count)
        ends = (frames * areas).cumsum(0)
        picture = (index[:, None] >= ends).sum(1)
        own, area = index - (ends - frames * areas)[picture], areas[picture]
        self.time, self.height, self.width = own // area, grid[picture, 1], grid[picture, 2]
        self.frame = index - own % area  # That is its first patch.
        block, inside, across = own % area // merge**2, own % merge**2, self.width // merge
        self.row = block // across * merge + inside // merge
        self.column = block % across * merge + inside % merge


@contextmanager
def packed(model: Any, count: int) -> Iterator[None]:
    """For a call with that many patches."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def positions(grid: Tensor, merge: int, include_temporal: bool = False, **_: Any) -> Tensor:
        own = _Patches(grid, count, merge)
        return torch.stack([own.time] * include_temporal + [own.row, own.column], 1)

    def frames(grid: Tensor, *_: Any, **__: Any) -> Tensor:
        return _Patches(grid, count, 1).frame

    def windows(
        grid: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
    ) -> tuple[Tensor, Tensor]:
        own, unit = _Patches(grid, count, spatial_merge_size), spatial_merge_size**2
        side = window_size // patch_size // spatial_merge_size * spatial_merge_size
        window = own.frame + own.row // side * ((own.width + side - 1) // side) + own.column // side
        order = (window * count + torch.arange(count)).view(-1, unit)[:, 0].argsort()
        return order, window.view(-1, unit)[order].flatten()

    helpers = {
        "get_vision_position_ids": positions,
        "get_vision_cu_seqlens": frames,
        "get_vision_attention_seqlens": lambda *args, **_: (frames(*args), 0),
        "get_vision_window_index": windows,
        "get_max_seqlen": lambda *_, **__: 0,
    }
    with ExitStack() as stack:
        for name in {type(module).__module__ for module in model.modules()}:
            namespace = vars(sys.modules[name]) if name.startswith("transformers.") else {}
            own = {key: each for key, each in helpers.items() if key in namespace}
            stack.enter_context(mock.patch.dict(namespace, own))
        ALL_ATTENTION_FUNCTIONS[_ATTENTION] = _attend
        config = model.config.vision_config
        stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", _ATTENTION))
        yield


def _attend(
    module: Any, *projected: Tensor, scaling: float, cu_seq_lens_q: Tensor, **_: Any
) -> tuple[Tensor, None]:
    together = cu_seq_lens_q[:, None] == cu_seq_lens_q
    query, key, value = projected
    mixed = scaled_dot_product_attention(query, key, value, together, scale=scaling)
    return mixed.transpose(1, 2), None
