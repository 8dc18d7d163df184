"""Gives a Transformers model implementations of attention and of experts that run on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"
_GPU_EXPERTS = ("deepgemm", "sonic", "/")
_GPU_ATTENTION = ("flash", "flex", "/", "paged|")


def replace_kernels(model: nn.Module) -> dict[str, str]:
    """Returns what was replaced by what. An implementation that the user registered stays."""
    replaced = {}
    owners = [module for module in model.modules() if hasattr(type(module), "_supports_sdpa")]
    has_sdpa = all(owner._supports_sdpa for owner in owners)
    for config in _configs(model):
        settings = vars(config)
        if any(mark in (settings.get(_ATTENTION) or "") for mark in _GPU_ATTENTION):
            # Flash attention caps Gemma 2's scores as eager attention does, and sdpa does not.
            plain = "sdpa" if has_sdpa and not settings.get("attn_logit_softcapping") else "eager"
            replaced[settings[_ATTENTION]], settings[_ATTENTION] = plain, plain
        if any(mark in (settings.get(_EXPERTS) or "") for mark in _GPU_EXPERTS):
            replaced[settings[_EXPERTS]], settings[_EXPERTS] = "grouped_mm", "grouped_mm"
    return replaced


def _configs(model: nn.Module) -> Iterator[Any]:
    pending: list[Any] = [vars(module).get("config") for module in model.modules()]
    seen = set()
    for config in pending:
        if hasattr(type(config), "sub_configs") and id(config) not in seen:
            seen.add(id(config))
            pending += [vars(config).get(name) for name in config.sub_configs]
            yield config
