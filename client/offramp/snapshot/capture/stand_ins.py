"""Pickles the layers of GPU libraries as plain ones with the same weights and the same keys."""

from __future__ import annotations

import sys
from collections import Counter
from functools import cached_property
from typing import Any

import torch
from torch import nn

from offramp.errors import CaptureError
from offramp.snapshot import accelerators
from offramp.snapshot.accelerators import Kind
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.capture.selection import Reduction
from offramp.snapshot.origin import package_of
from offramp.snapshot.rebuild import makers, plain
from offramp.snapshot.weights import repacked
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory

_CLASSES: dict[Kind, type[nn.Module]] = {
    Kind.LINEAR_4BIT: nn.Linear,
    Kind.LINEAR_8BIT: nn.Linear,
    Kind.LINEAR_FLOAT8: nn.Linear,
    Kind.EMBEDDING: nn.Embedding,
    Kind.LAYER_NORM: nn.LayerNorm,
    Kind.RMS_NORM: nn.RMSNorm,
    Kind.OFFSET_RMS_NORM: plain.OffsetRMSNorm,
    Kind.SWIGLU: plain.GatedMLP,
    Kind.GEGLU: plain.GatedMLP,
    Kind.EXPERTS: plain.Experts,
    Kind.RELU_SQUARED: plain.ReLUSquared,
}
_LIBRARIES = accelerators.PACKAGES | {"peft"}
_QUANTIZED = (Kind.LINEAR_4BIT, Kind.LINEAR_8BIT, Kind.EMBEDDING)
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
)


def class_for(kind: Kind) -> type[nn.Module]:
    return _CLASSES.get(kind) or sys.modules["peft.tuners.lora.layer"].Linear


class StandIns:
    def __init__(self, inventory: Inventory, weights: Weights) -> None:
        self._inventory = inventory
        self._weights = weights
        self.replaced: dict[str, str] = {}
        """For the manifest: what the worker gets in place of what."""

    def adapt(self, module: Any, kind: Kind, state: dict[str, Any]) -> dict[str, Any]:
        """The state that the stand-in needs, from that of the layer."""
        theirs = next(c for c in type(module).__mro__ if package_of(c) in _LIBRARIES)
        self.replaced[f"{package_of(theirs)}.{theirs.__name__}"] = class_for(kind).__name__
        state = {name: value for name, value in state.items() if not _is_library_state(value)}
        parameters = dict(state.get("_parameters", {}))
        if kind in _QUANTIZED:
            parameters["weight"] = self._dequantized(module, parameters["weight"])
        if kind is Kind.OFFSET_RMS_NORM:
            parameters.setdefault("weight", None)
        return state | _attributes(module, kind, parameters) | {"_parameters": parameters}

    def _dequantized(self, module: Any, weight: Any) -> Any:
        """The trainer only copies the packed bytes, which do not change and so are sent once."""
        own = vars(module._parameters.get("weight", module))
        if packing := own.get("quant_state") or vars(module).get("quant_state"):
            key, nested = self._weights.keys.get(id(weight)), None
            if repacked.is_repacked(packing):
                if f"{key}.absmax" not in self._weights.tensors:
                    raise CaptureError(
                        f"bitsandbytes has repacked {key} for this CPU. Submit the model unsharded "
                        "and without `state_dict=`."
                    )
                packing = repacked.usual(packing)
            if inner := packing.state2:
                table = self._stored(f"{key}.nested_quant_map", inner.code)
                nested = (table, inner.absmax, inner.blocksize), packing.offset
            scales = self._stored(f"{key}.absmax", packing.absmax)
            blocks = packing.code, scales, packing.blocksize
            shape, dtypes = tuple(packing.shape), (packing.dtype, self._dtype)
            return Reduction(plain.from_4_bits, weight, blocks, nested, shape, dtypes)
        if weight.dtype == torch.int8:  # Its first call moves the scales to the layer.
            largest = own["SCB"] if own.get("SCB") is not None else module.state.SCB
            return Reduction(plain.from_8_bits, weight, largest, self._dtype)
        return weight  # It is quantized only when it is moved to a device.

    def _stored(self, key: str, tensor: torch.Tensor) -> Any:
        """For a tensor of which the state dict has a copy."""
        is_stored = key in self._weights.tensors
        return Reduction(makers.weight, key, None, False) if is_stored else tensor

    @cached_property
    def _dtype(self) -> torch.dtype:
        """That of the activations: the one that most unquantized weights have, adapters aside."""
        sizes: Counter[torch.dtype] = Counter({torch.float32: 0})
        for prefix, module in self._inventory.modules.items():
            is_quantized = accelerators.kind_of(type(module)) in _QUANTIZED
            for name, value in self._inventory.shards.parameters(module).items():
                if value is None or "lora_" in prefix or (is_quantized and name == "weight"):
                    continue
                if value.dtype.is_floating_point:
                    sizes[value.dtype] += torch.Size(value.shape).numel()
        return sizes.most_common(1)[0][0]


def _is_library_state(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and accelerators.is_theirs(value)


def _attributes(module: Any, kind: Kind, parameters: dict[str, Any]) -> dict[str, Any]:
    own = vars(module)
    if kind is Kind.LORA:
        return {"is_target_conv_1d_layer": False}
    if kind is Kind.LAYER_NORM and "normalized_shape" not in own:
        shape, eps = tuple(parameters["weight"].shape), own.get("eps", own.get("epsilon"))
        return {"normalized_shape": shape, "eps": eps, "elementwise_affine": True}
    if kind in (Kind.SWIGLU, Kind.GEGLU):
        return {
            "projections": next(names for names in _PROJECTIONS if names[0] in module._modules),
            "is_gelu": kind is Kind.GEGLU,
            "multipliers": (own.get("gate_multiplier", 1.0), own.get("down_multiplier", 1.0)),
        }
    return {}


def refuse_what_needs_a_gpu(inventory: Inventory, reach: Reach) -> None:
    """A layer that the exported method cannot reach, such as a loss, does no harm."""
    for prefix, module in inventory.modules.items():
        library = accelerators.gpu_library(type(module))
        if vars(module).get("_is_expert_parallel"):
            library = "Transformers' expert parallelism"
        if not library or type(module).__name__.endswith(("Loss", "JSD", "CrossEntropy")):
            continue
        if all(name.isdecimal() or reach.needs(name) for name in prefix.split(".")[:-1]):
            raise CaptureError(
                f"{prefix.rstrip('.') or 'The model'} is a {type(module).__name__} of {library}, "
                "which a worker cannot run. Submit the same model built from plain PyTorch layers, "
                "with these weights as `state_dict=`, or store the weights alone with formats=()."
            )
