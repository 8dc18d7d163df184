"""What `Flux.state(model)` holds, in PyTorch's layouts.

A state has its layers' fields and not their types, so the fields tell what a layer is.
"""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offramp.checkpoints import jld2, locate
from offramp.errors import SnapshotError
from offramp.snapshot.format.description import Layer
from offramp.snapshot.nesting import leaves, map_tensors

_OF_NORMS = {"gamma": "weight", "scale": "weight", "beta": "bias", "bias": "bias"}
_OF_NORMS |= {"mu": "running_mean", "sigma2": "running_var"}
_INPUTS, _OUTPUTS = ("input", "inputs", "x"), ("output", "outputs", "y")


@dataclass(frozen=True)
class State:
    state_dict: dict[str, Tensor]
    step: int | None
    layers: tuple[Layer, ...]
    inputs: tuple[Any, ...]
    outputs: Any
    """What Flux gave for those inputs."""


def read(path: Path, key: str | None) -> State:
    contents = jld2.read(path)
    models = [name for name, node in contents.items() if any(_layers(node, name))]
    if key not in models and (key or len(models) != 1):
        problem = "is ambiguous" if models and not key else f"has no model {key or 'in it'}"
        cure = f"Choose with --key: {', '.join(models)}." if models else "Save Flux.state(model)."
        raise SnapshotError(f"{path} {problem}. {cure}")
    layers, state = [], dict[str, Tensor]()
    for layer, tensors in _layers(contents[key or models[0]], "", is_strict=True):
        layers.append(layer)
        state |= {f"{layer.path}.{name}".lstrip("."): each for name, each in tensors.items()}

    dtype = next(iter(state.values())).dtype
    inputs, outputs = (_saved(contents, names, dtype) for names in (_INPUTS, _OUTPUTS))
    if (inputs is None) != (outputs is None):
        raise SnapshotError(f"{path} must have both `input` and `output` for a proof, or neither.")
    if any(layer.kind == "table" for layer in layers):  # Julia counts a table's rows from 1.
        inputs = map_tensors(inputs, lambda t: t if t.is_floating_point() else t.long() - 1)
    args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    return State(state, locate.step(contents), tuple(layers), args, outputs)


def _layers(
    node: Any, path: str, eps: Any = None, *, is_strict: bool = False
) -> Iterator[tuple[Layer, dict[str, Tensor]]]:
    if not isinstance(node, dict):
        return
    fields = {"".join(map(_spelled, name)): value for name, value in node.items()}
    arrays = {n: torch.from_numpy(v) for n, v in fields.items() if isinstance(v, np.ndarray)}
    if arrays and (found := _layer(path, fields, arrays, fields.get("epsilon", eps))):
        yield found
    elif arrays and is_strict:
        raise SnapshotError(
            f"The layer {path or 'at the top'} has the arrays {', '.join(arrays)}. Offramp reads "
            "dense, convolutional, transposed, normalizing and embedding layers."
        )
    for name, child in node.items():
        inside = f"{path}.{name}".lstrip(".")
        yield from _layers(child, inside, fields.get("epsilon"), is_strict=is_strict)


def _spelled(letter: str) -> str:
    letter = unicodedata.normalize("NFKC", letter)
    words = unicodedata.name(letter, "").split()
    return words[-1].lower() if "GREEK" in words else letter


def _layer(
    path: str, fields: Mapping[str, Any], arrays: dict[str, Tensor], eps: Any
) -> tuple[Layer, dict[str, Tensor]] | None:
    if arrays.keys() <= _OF_NORMS.keys() and arrays.keys() != {"bias"}:
        settings = {"eps": eps, "num_groups": fields.get("G")}
        numbers: Any = {name: each for name, each in settings.items() if each is not None}
        return Layer(path, "norm", numbers), {_OF_NORMS[n]: t for n, t in arrays.items()}
    if (weight := arrays.get("weight")) is None or not arrays.keys() <= {"weight", "bias"}:
        return None
    if weight.dim() == 2 and "bias" in fields:  # It is `false` in a layer without one.
        return Layer(path, "dense"), arrays | {"weight": weight.T}
    if weight.dim() == 2:
        return Layer(path, "table"), arrays
    is_bilinear = "stride" not in fields and weight.shape[2:] == arrays.get("bias", weight).shape
    if weight.dim() not in (3, 4, 5) or is_bilinear:
        return None
    # PyTorch correlates. So does CrossCor, the one without groups, and the others convolve.
    if "groups" in fields or "stride" not in fields:
        weight = weight.flip(list(range(2, weight.dim())))
    steps = (name for name in ("stride", "dilation") if isinstance(fields.get(name), dict))
    sizes: Any = {name: tuple(fields[name].values())[::-1] for name in steps}
    kind: Any = "transposed" if "outpad" in fields else "kernel"
    return Layer(path, kind, sizes), arrays | {"weight": weight}


def _saved(contents: Mapping[str, Any], names: tuple[str, ...], dtype: torch.dtype) -> Any:
    """An array, or a tuple of several. Flux computes in its weights' type, whatever it is given."""
    found = leaves(next((contents[name] for name in names if name in contents), None))
    tensors = [torch.from_numpy(each) for _, each in found if isinstance(each, np.ndarray)]
    tensors = [each.to(dtype) if each.is_floating_point() else each for each in tensors]
    return tuple(tensors) if tensors[1:] else next(iter(tensors), None)
