"""The changes that a model needs before an export, and that must not change what it computes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from offramp.snapshot.weights.wrappers import inner_module, inner_name
from offramp_export.model import quantized
from offramp_export.refusal import Refusal

MERGING = "merging its adapters"


def needed(model: nn.Module, *, merge_lora: bool) -> dict[str, Callable[[nn.Module], nn.Module]]:
    """By name. Each works in place."""
    steps: dict[str, Callable[[nn.Module], nn.Module]] = {}
    if any(inner_name(type(module)) for module in model.modules()):
        steps["removing its wrappers"] = unwrapped
    if merge_lora:
        steps[MERGING] = _merged
    if any(map(quantized.is_dynamic, model.modules())):
        steps["spelling out its quantized layers"] = partial(_replace_all, change=quantized.plain)
    if _configs_with_cache(model):
        steps["turning off its key-value cache"] = _without_cache
    return steps


def _configs_with_cache(model: nn.Module) -> list[Any]:
    configs = (vars(module).get("config") for module in model.modules())
    return [
        config
        for config in configs
        if type(config).__module__.startswith("transformers") or hasattr(config, "model_type")
        if getattr(config, "use_cache", False)
    ]


def _without_cache(model: nn.Module) -> nn.Module:
    """A Transformers cache is an object that no artifact can return."""
    for config in _configs_with_cache(model):
        config.use_cache = False
    return model


def unwrapped(module: nn.Module) -> nn.Module:
    return _replace_all(module, inner_module)


def _replace_all(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    module = change(module)
    if not isinstance(module, torch.jit.ScriptModule):
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = _replace_all(child, change)
    return module


def _merged(model: nn.Module) -> nn.Module:
    merged = []

    def merge(module: Any) -> Any:
        if hasattr(type(module), "get_base_model") or hasattr(type(module), "merge_and_unload"):
            if not hasattr(module, "merge_and_unload"):
                return module  # Prompt tuning has nothing to merge.
            _untie_adapted(module)
            merged.append(module)
            return module.merge_and_unload()
        # Adapters injected without a PeftModel, as by Transformers' `add_adapter`.
        if hasattr(type(module), "get_base_layer") and hasattr(type(module), "merge"):
            _untie_adapted(module)
            merged.append(module)
            module.merge()
            return module.get_base_layer()
        return module

    model = _replace_all(model, merge)
    if not merged:
        raise Refusal(
            "bad_options", "merge_lora=True, but the model has no PEFT adapter to merge. Drop it."
        )
    return model.eval()


def _untie_adapted(model: Any) -> None:
    """An update merged into a tied weight would also reach the layer that was not adapted."""
    for module in model.modules():
        base = module._modules.get("base_layer")
        if isinstance(getattr(base, "weight", None), nn.Parameter):
            base.weight = nn.Parameter(base.weight.detach().clone(), requires_grad=False)
