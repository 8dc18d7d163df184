"""A Transformers model as it was trained: its weights by the library's names, in their dtypes."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot import prompts
from offramp.snapshot.weights.wrappers import inner_module, unwrapped_key
from offramp_export.internals.widened import as_held, mapped
from offramp_export.prepare.configs import OF_THE_TRAINER
from offramp_export.prepare.preparation import Prepared
from offramp_export.refusal import Refusal

State = dict[str, Tensor]


class Trained:
    """Make it, and call `merged`, before any step has changed the model."""

    def __init__(self, model: nn.Module, prepared: Prepared, were_bfloat16: Collection[Tensor]):
        self.model: Any = model
        self.prepared = prepared
        self.request = prepared.request
        self._were_bfloat16 = were_bfloat16
        self.inner = prompts.pretrained(model)
        self.cls = _library_class(self.inner or model)
        self.config = _for_serving(self.inner)
        self._own = dict(_entries(self.inner, _without_adapter))
        narrowed = {tensor: self.narrowed(tensor) for tensor in self._own.values()}
        self.base = {name: narrowed[tensor] for name, tensor in self._own.items()}
        """Without any adapter. Tied weights are one tensor."""
        sizes = Counter[torch.dtype]()
        for tensor in filter(Tensor.is_floating_point, narrowed.values()):
            sizes[tensor.dtype] += tensor.numel()
        self.dtype = max(sizes, key=sizes.__getitem__)
        """That of most weights, and thus of the model once it is loaded."""
        self.is_adapted = any(map(_is_adapted, self.inner.modules()))
        self.is_rounded = self.dtype.itemsize < 4 and (self.is_adapted or len(sizes) > 1)
        """Whether merging or loading rounds some weights."""
        buffers = {str(unwrapped_key(self.inner, n)): t for n, t in self.inner.named_buffers()}
        self.cast_buffers = {
            name: dtype
            for name, each in buffers.items()
            if name not in self.base and each.is_floating_point()
            if (dtype := self.narrowed(each).dtype).itemsize < 4
        }
        """Those that no folder holds and that `model.to(dtype)` has rounded: rotary frequencies."""
        self.attention = "eager" if self.inner.config._attn_implementation == "eager" else None

    def narrowed(self, tensor: Tensor) -> Tensor:
        held = as_held(tensor).detach()
        return held.bfloat16() if tensor in self._were_bfloat16 else held

    def trainable(self) -> list[str]:
        """The base's own weights that the trainer may have changed."""
        return [name for name, tensor in self._own.items() if tensor.requires_grad]

    def merged(self) -> tuple[State, State]:
        """The weights to save, and in float32 those that saving or loading rounds to bfloat16.

        Each layer is merged in float32 and rounded once, and then leaves the memory.
        """
        state, exact, scratch = {}, {}, self.request.scratch
        for name, tensor in _entries(self.inner, _merged_copy):
            if tensor is self._own.get(name):
                state[name] = wide = self.base[name]
            else:
                dtype = self.base[name].dtype if name in self.base else self.dtype
                state[name] = mapped(tensor.detach().to(dtype), scratch)
                wide = mapped(tensor.detach(), scratch) if self.dtype == torch.bfloat16 else tensor
            if (self.dtype, wide.dtype) == (torch.bfloat16, torch.float32):
                exact[name] = wide
        return state, exact

    def loaded(self, source: Any, **arguments: Any) -> Any:
        """A new model that the library has made."""
        model, found = self.cls.from_pretrained(
            source, attn_implementation=self.attention, output_loading_info=True, **arguments
        )
        if missing := sorted(found["missing_keys"]):
            raise KeyError(missing[0])
        return model

    def round_buffers(self, model: nn.Module) -> None:
        """As the trainer's are."""
        for name, each in prompts.pretrained(model).named_buffers():
            if dtype := self.cast_buffers.get(name):
                each.data = each.to(dtype).to(each.dtype)

    def untuned(self) -> Any:
        config = copy.deepcopy(self.config)
        return self.loaded(None, config=config, state_dict=dict(self.base), dtype=self.dtype)


def _library_class(model: nn.Module) -> Any:
    is_ours = prompts.pretrained(model) is not None
    for cls in type(model).__mro__ if is_ours else ():
        if cls.__module__.startswith("transformers.models.") and "PreTrained" not in cls.__name__:
            return cls
    raise Refusal(
        "bad_options",
        f"Such files hold no code, so they need a model class of the Transformers library, and "
        f"this is a {type(model).__name__}. If it holds one, submit that. Or ask for 'onnx'.",
    )


def _for_serving(model: Any) -> Any:
    config = copy.deepcopy(model.config)
    for name in vars(config).keys() & OF_THE_TRAINER:
        delattr(config, name)
    for each in (config, config.get_text_config(decoder=True)) if model.can_generate() else ():
        if hasattr(each, "use_cache"):
            each.use_cache = True  # Trainers turn it off.
    return config


def _entries(
    module: nn.Module, unload: Callable[[Any], nn.Module], prefix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """Those of a state dict, past the trainer's wrappers and with each adapted layer unloaded."""
    while _is_adapted(module := inner_module(module)):
        module = unload(module)
    own: Mapping[str, Tensor | None] = {**module._parameters, **module._buffers}
    for name, tensor in own.items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor
    for name, child in module._modules.items():
        yield from () if child is None else _entries(child, unload, f"{prefix}{name}.")


def _is_adapted(module: nn.Module) -> bool:
    if (peft := sys.modules.get("peft")) is None:
        return False
    kinds = peft.tuners.tuners_utils.BaseTunerLayer, peft.utils.AuxiliaryTrainingWrapper
    return isinstance(module, kinds)


def _without_adapter(layer: Any) -> nn.Module:
    found: nn.Module = getattr(layer, "original_module", None) or layer.base_layer
    return found


def _merged_copy(layer: Any) -> nn.Module:
    memo: dict[int, Any] = {
        id(each): nn.Parameter(as_held(each).detach().to(torch.float32, copy=True), False)
        for each in layer.parameters()
    }
    layer, merges = copy.deepcopy(layer, memo), not layer.disable_adapters
    if unload := getattr(layer, "unload_and_optionally_merge_module", None):
        layer = unload(merge=merges, safe_merge=False, adapter_names=None)
    else:
        if merges:
            layer.merge()
        layer = layer.get_base_layer()
    assert isinstance(layer, nn.Module)
    return layer
