"""Gives the weights of another framework's layers the keys of a PyTorch twin, by their order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd, _ConvTransposeNd

from offramp.snapshot.format.description import Layer
from offramp_export.refusal import Refusal

_KINDS = {"dense": nn.Linear, "kernel": _ConvNd, "transposed": _ConvTransposeNd}
_COUNTER = "num_batches_tracked"


def bound(
    model: nn.Module, layers: Sequence[Layer], weights: Mapping[str, Tensor], *, is_proved: bool
) -> dict[str, Any]:
    """`is_proved` says that saved outputs will show whether the order was right."""
    own, theirs = _by_layer(model.state_dict()), _by_layer(weights)
    if len(own) != len(layers):
        raise _misfit(f"the file has {len(layers)} layers with weights, and the twin {len(own)}")
    state = {key: value for key, value in model.state_dict().items() if key.endswith(_COUNTER)}
    for (path, tensors), layer in zip(own.items(), layers, strict=True):
        given = theirs.get(layer.path, {})
        _check(model.get_submodule(path), layer, f"{layer.path!r} would be {path!r}")
        if _shapes(given) != _shapes(tensors):
            raise _misfit(
                f"{layer.path!r} has {_shapes(given)}, and {path!r}, which comes in its place, has "
                f"{_shapes(tensors)}"
            )
        state |= {f"{path}.{name}".lstrip("."): tensor for name, tensor in given.items()}
    for one, other in () if is_proved else itertools.combinations(own, 2):
        if _shapes(own[one]) == _shapes(own[other]) and not _are_in_a_row(model, one, other):
            raise Refusal(
                "weights_mismatch",
                f"It is ambiguous which weights belong to {one!r} and which to {other!r}, since "
                "they have the same shapes. Save `input` and `output` in the file, or put the two "
                "in an nn.Sequential.",
            )
    return state


def _by_layer(state: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    layers: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        path, _, name = key.rpartition(".")
        if name != _COUNTER:
            layers.setdefault(path, {})[name] = tensor
    return layers


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensors[name].shape) for name in sorted(tensors)}


def _check(module: nn.Module, layer: Layer, pairing: str) -> None:
    kind = (_KINDS | {"table": (nn.Embedding, nn.EmbeddingBag)}).get(layer.kind, nn.Module)
    if not isinstance(module, kind):
        raise _misfit(f"{pairing}, but a {layer.kind} layer is no {type(module).__name__}")
    for name, theirs in layer.settings.items():
        ours: Any = getattr(module, name, theirs)
        is_rounded = isinstance(theirs, float) and ours and math.isclose(ours, theirs, rel_tol=1e-3)
        if ours != theirs and not is_rounded:
            raise _misfit(f"{pairing}, but its {name} is {theirs} in the file, and {ours} there")


def _are_in_a_row(model: nn.Module, one: str, other: str) -> bool:
    steps = zip(one.split("."), other.split("."), strict=False)
    shared = [step for step, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], steps)]
    return isinstance(model.get_submodule(".".join(shared)), nn.Sequential | nn.ModuleList)


def _misfit(problem: str) -> Refusal:
    return Refusal(
        "weights_mismatch",
        f"The weights do not fit their twin: {problem}. Define its layers in the file's order.",
    )
