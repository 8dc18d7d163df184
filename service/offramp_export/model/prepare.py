"""What every model gets before any route sees it, the eager reference included."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import attention
from torch.overrides import TorchFunctionMode

from offramp.snapshot.weights.wrappers import inner_module, inner_name
from offramp_export.internals import (
    autocast_disabled,
    autograd_functions_inlined,
)
from offramp_export.internals.speed import arithmetic_remembered, linear_in_weights
from offramp_export.refusal import Refusal

_MAPPED_BYTES = 2**22


@contextmanager
def inference() -> Iterator[None]:
    """The settings under which a model is run and exported."""
    # The fused attention path zeroes padded rows, which no exporter can record.
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            autograd_functions_inlined(),
            autocast_disabled(),
            # GPU code may allow only attention kernels that a CPU lacks. All compute the same.
            mock.patch.object(attention, "_sdpa_kernel", return_value=None),
            linear_in_weights(),
            arithmetic_remembered(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def steps(model: nn.Module, *, merge_lora: bool) -> dict[str, Callable[[nn.Module], nn.Module]]:
    """The changes that this model needs before an export, by name. Each works in place."""
    needed: dict[str, Callable[[nn.Module], nn.Module]] = {}
    if any(inner_name(type(module)) for module in model.modules()):
        needed["removing its wrappers"] = unwrapped
    if merge_lora:
        needed["merging its adapters"] = _merged
    if _configs_with_cache(model):
        needed["turning off its key-value cache"] = _without_cache
    return needed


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


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes, under every name that they have."""
    found = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, value in holder.items():
                if isinstance(value, Tensor):
                    found[f"{prefix}.{name}" if prefix else name] = value
    return found


def has_bfloat16(tensors: Iterable[Tensor]) -> bool:
    return any(tensor.dtype == torch.bfloat16 for tensor in tensors)


def upcast(model: nn.Module, scratch: Path) -> None:
    """Widen bfloat16 to float32, which is exact. onnxruntime has few CPU kernels for bfloat16.

    Large results lie in files, as the weights did, so the kernel can take their memory back.
    """
    for tensor in named_tensors(model).values():
        if tensor.dtype == torch.bfloat16:
            wide = tensor.data.float()
            is_large = wide.layout == torch.strided and wide.nbytes >= _MAPPED_BYTES
            tensor.data = _mapped(wide, scratch) if is_large else wide


def _mapped(tensor: Tensor, folder: Path) -> Tensor:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(tensor.contiguous().numpy().data)
        file.flush()
        return torch.from_file(file.name, size=tensor.numel(), dtype=tensor.dtype).view(
            tensor.shape
        )


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


class Float32ForBfloat16(TorchFunctionMode):
    """Keeps an upcast model in float32 where its code asks for bfloat16 by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            func = Tensor.float
        keywords = {name: self._widen(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._widen, args), **keywords)

    @staticmethod
    def _widen(value: Any) -> Any:
        return torch.float32 if value is torch.bfloat16 else value
