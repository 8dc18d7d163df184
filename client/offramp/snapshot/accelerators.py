"""Recognises what GPU libraries put into a model. By name, so that none of them is imported."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from enum import Enum, auto
from types import FunctionType, MethodType
from typing import Any

from offramp.snapshot.memo import per_class
from offramp.snapshot.origin import is_user_module, package_of

PACKAGES = frozenset({"apex", "bitsandbytes", "deepspeed", "kernels", "liger_kernel", "torchao"})
"""Their functions compute what the ones that they replace do."""


class Kind(Enum):
    """What a layer computes."""

    LINEAR_4BIT = auto()
    LINEAR_8BIT = auto()
    LINEAR_FLOAT8 = auto()
    EMBEDDING = auto()
    LORA = auto()
    LAYER_NORM = auto()
    RMS_NORM = auto()
    OFFSET_RMS_NORM = auto()
    SWIGLU = auto()
    GEGLU = auto()
    EXPERTS = auto()
    RELU_SQUARED = auto()


_CLASSES = {
    "bitsandbytes": {
        Kind.LINEAR_4BIT: "Linear4bit",
        Kind.LINEAR_8BIT: "Linear8bitLt",
        Kind.EMBEDDING: "Embedding4bit Embedding8bit",
    },
    "peft.tuners.lora.bnb": {Kind.LORA: "Linear4bit Linear8bitLt"},
    "torchao": {Kind.LINEAR_FLOAT8: "Float8Linear"},
    "apex": {
        Kind.LAYER_NORM: "FusedLayerNorm MixedFusedLayerNorm FastLayerNorm",
        Kind.RMS_NORM: "FusedRMSNorm MixedFusedRMSNorm",
    },
    "liger_kernel": {
        Kind.LAYER_NORM: "LigerLayerNorm",
        Kind.OFFSET_RMS_NORM: "LigerRMSNorm LigerRMSNormForGemma4 LigerRMSNormForMuseGlimmer",
        Kind.SWIGLU: """LigerSwiGLUMLP LigerTiledSwiGLUMLP LigerPhi3SwiGLUMLP
            LigerBlockSparseTop2MLP LigerQwen3MoeSwiGLUMLP LigerHunyuanV1SwiGLUMLP
            LigerFalconH1SwiGLUMLP""",
        Kind.GEGLU: "LigerGEGLUMLP LigerTiledGEGLUMLP",
        Kind.EXPERTS: "LigerExperts",
        Kind.RELU_SQUARED: "LigerReLUSquared",
    },
}
_MANTISSA_BITS = {Kind.LINEAR_FLOAT8: 3, Kind.LINEAR_8BIT: 6, Kind.LINEAR_4BIT: 7}
"""Of the activations that such a layer multiplies."""
_ONLY_ON_GPUS = {"transformer_engine": "Transformer Engine", "liger_kernel": "Liger"}


@per_class
def kind_of(cls: type) -> Kind | None:
    """For such a library's own layer, and a subclass that the user has derived from one."""
    for base in cls.__mro__:
        kinds = _CLASSES.get(base.__module__) or _CLASSES.get(package_of(base), {})
        if kind := next((k for k, names in kinds.items() if base.__name__ in names.split()), None):
            return kind
        if "forward" in vars(base) and not is_user_module(base.__module__):
            break
    return None


@per_class
def gpu_library(cls: type) -> str | None:
    """The name of the library, for a layer that runs on nothing else and has no stand-in."""
    names = (_ONLY_ON_GPUS.get(package_of(base)) for base in cls.__mro__)
    return None if kind_of(cls) else next(filter(None, names), None)


def is_theirs(value: Any) -> bool:
    return home_of(value) in PACKAGES


def home_of(value: Any) -> str:
    """The package that has defined a function, a method, a class or an object's class."""
    while type(value) is functools.partial:
        value = value.func
    value = value.__func__ if type(value) is MethodType else value
    if type(value) is FunctionType:  # `functools.wraps` may have lent it another module's name.
        return str(value.__globals__.get("__name__")).partition(".")[0]
    return package_of(value if issubclass(type(value), type) else type(value))


def mantissa_bits(classes: Iterable[type]) -> list[int]:
    kinds = filter(None, map(kind_of, classes))
    return [_MANTISSA_BITS[kind] for kind in kinds if kind in _MANTISSA_BITS]
