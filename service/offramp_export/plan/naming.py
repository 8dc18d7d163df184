"""Gives the axes that were found the names that people would."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

from offramp.snapshot.options import Axis
from offramp_export.plan.discovery import Group

Axes = dict[str, dict[int, Axis]]

_SPATIAL = {2: ("height", "width"), 3: ("depth", "height", "width")}
_FILLER = re.compile(r"[._]?(input_)?(ids|values|features|embeds|tokens|mask)$")


def named(groups: Sequence[Group], inputs: Mapping[str, Tensor]) -> Axes:
    """As `dynamic_axes` takes them."""
    names, tensors = list(inputs), list(inputs.values())
    axes: Axes = {}
    taken: set[str] = set()
    for group in groups:
        index, dim = group[0]
        dynamic = {d for other in groups for i, d in other if i == index}
        name = plain = _name(tensors[index], dim, dynamic, is_first=not taken)
        owner = re.sub(r"\W+", "_", _FILLER.sub("", names[index]) or names[index])
        for candidate in (plain, f"{owner}_{plain}", f"{owner}_{dim}", f"axis_{len(taken)}"):
            if (name := candidate) not in taken:
                break
        taken.add(name)
        for index, dim in group:
            axes.setdefault(names[index], {})[dim] = Axis(name)
    return axes


def _name(tensor: Tensor, dim: int, dynamic: set[int], *, is_first: bool) -> str:
    rank = tensor.dim()
    if dim == 0:
        return "batch" if is_first else "count"
    if tensor.is_floating_point() or tensor.element_size() == 1:
        is_image = rank == 3 and 0 not in dynamic and len(tensor) <= 4
        channels_last = rank > 3 and rank - 1 not in dynamic and tensor.shape[-1] <= 4
        start = 1 if is_image or channels_last else 2
        if spatial := _SPATIAL.get(2 if is_image else rank - 2):
            return spatial[dim - start] if 0 <= dim - start < len(spatial) else "channels"
    return "features" if dynamic & set(range(1, dim)) else "length"
