"""Pickles an `nn.Module` as it would be had training never touched it."""

from __future__ import annotations

import functools
import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from offramp.snapshot import accelerators
from offramp.snapshot.capture import lightning
from offramp.snapshot.capture.code import CodeReducer, Reduced
from offramp.snapshot.capture.selection import Selector, is_training_only
from offramp.snapshot.capture.stand_ins import StandIns, class_for
from offramp.snapshot.interception import original, without_interceptions
from offramp.snapshot.memo import per_class
from offramp.snapshot.origin import is_importable, is_user_module, package_of
from offramp.snapshot.rebuild import makers
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.sharding import FLAT_PARAMETER, Shards, original_class

_BUILT_IN = frozenset(vars(nn.Module()))
_CONTENTS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
FORWARD_HOOKS = {
    "_forward_pre_hooks": ("_forward_pre_hooks_with_kwargs",),
    "_forward_hooks": ("_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
}
# Their hooks shard, move or watch a model. Transformers puts its own back when it needs them.
_TRAINING_HOOKS = (
    "torch.distributed.",
    "torch.profiler.",
    "torch.utils.module_tracker",
    "transformers.utils.output_capturing",
    "accelerate.",
    "deepspeed.",
    "lightning.",
    "pytorch_lightning.",
    "wandb.",
)
_TRAINING_ATTRIBUTES = (
    "__composable_api_",
    "_compiled_call_impl",
    "_output_capturing_hooks_installed",
    "_hf_hook",
    "_wandb_",
    "_kernel_repo",
    # Those of Transformers' tensor parallelism, and of ZeRO-3.
    "_mesh_manager",
    "_device_mesh",
    "_unit_mesh",
    "_tp_size",
    "_external_params",
    "_original_parameters",
    FLAT_PARAMETER,
)
# Accelerate replaces `forward` on the instance, for autocast or offloading, and keeps it here.
_SAVED_FORWARDS = ("_original_forward", "_old_forward")
_PATCHED = frozenset({"extra_repr", "_get_name", "to_empty"})
"""The methods that Liger and DeepSpeed replace on an instance, besides `forward`."""


class ModuleReducer:
    def __init__(
        self, selector: Selector, code: CodeReducer, shards: Shards, stand_ins: StandIns
    ) -> None:
        self._stand_ins = stand_ins
        self._selector = selector
        self._code = code
        self._shards = shards
        self._noted: set[type] = set()

    def reduce(self, module: nn.Module) -> Reduced | None:
        """None where the module has its own way of being pickled."""
        if wrappers.inner_name(type(module)):
            # A parent's code may reach through the wrapper, as in `self.ema.module(x)`.
            names = map(wrappers.inner_name, map(type, wrappers.layers(module)))
            aliases = [name for name in names if name and self._selector.reach.mentioned(name)]
            return makers.unwrapped, (wrappers.inner_module(module), aliases)

        if stands_for_kernel(module):
            # It stands for a function, and would pickle its kernel. A new one has none.
            self._stand_ins.replaced[f"a hub kernel for {module.kernel_layer_name}"] = "PyTorch"
            return makers.same, (type(module)(),)

        cls = original_class(type(module))
        kind = accelerators.kind_of(cls)
        if kind and not is_user_module(cls.__module__):
            cls = class_for(kind)
        if cls not in self._noted:
            self._noted.add(cls)
            self._code.note_class(cls)
        if _has_own_reduce(cls):
            return None
        state = _state_of(module, cls)
        if isinstance(state, dict):
            state = self._filter(module, cls, without_interceptions(state))
            state = self._stand_ins.adapt(module, kind, state) if kind else state
        return makers.module, (cls,), state

    def _filter(self, module: nn.Module, cls: type, state: dict[str, Any]) -> dict[str, Any]:
        parameters = (
            self._shards.parameters(module) if self._shards else state.get("_parameters", {})
        )
        is_zero = "ds_id" in state
        own = {
            name: state[name]
            for name in _own_names(tuple(state))
            if name not in parameters  # FSDP1 leaves views of them as plain attributes.
            and not (
                (name in _PATCHED or (is_zero and name != "forward"))
                and accelerators.is_theirs(state[name])
            )
        }
        for name in _SAVED_FORWARDS:
            if name in own:
                own["forward"] = own.pop(name)
        if "forward" in own:
            self._restore_forward(module, cls, own)

        kept = lightning.take_state(module, own, self._selector) if _is_lightning(cls) else {}
        own = self._selector.without_data(cls, own)
        if _is_users(cls):
            kept |= self._selector.select(cls.__name__, own)
        elif self._selector.on_accelerator:
            kept |= {name: self._selector.moved(name, value) for name, value in own.items()}
        else:
            kept |= own

        # What is empty is left out, since the worker's torch supplies its own.
        kept |= {name: state[name] for name in _CONTENTS if state.get(name)}
        if parameters or "_parameters" in kept:
            kept["_parameters"] = parameters
        kept["training"] = module.training
        for name, flags in FORWARD_HOOKS.items():
            if state.get(name):
                kept[name] = OrderedDict(
                    (key, hook) for key, hook in state[name].items() if not is_training_hook(hook)
                )
                kept |= {flag: state[flag] for flag in flags if state.get(flag)}
        return kept

    def _restore_forward(self, module: nn.Module, cls: type, own: dict[str, Any]) -> None:
        """Undo what sharded the `forward` of this instance, or put a GPU's kernel in its place."""
        replaced = self._stand_ins.replaced
        while inner := _inside_trl(own["forward"]):
            own["forward"] = inner
        while inner := _inside_tensor_parallel(own["forward"]):
            own["forward"], replaced["Transformers' tensor parallelism"] = inner, "whole layers"
        function = _function_of(own["forward"])
        if "_kernel_repo" in vars(module) or _is_hub_kernel(cls, function):
            replaced[f"a hub kernel for {cls.__name__}"] = "its own forward"
        elif accelerators.home_of(function) == "liger_kernel":
            replaced[f"Liger's forward for {cls.__name__}"] = "its own forward"
        elif function is not getattr(cls, "forward", cls):
            return
        del own["forward"]


@functools.lru_cache(maxsize=4096)
def _own_names(names: tuple[str, ...]) -> list[str]:
    return [n for n in names if n not in _BUILT_IN and not n.startswith(_TRAINING_ATTRIBUTES)]


def _inside_tensor_parallel(forward: Any) -> Any:
    name = getattr(forward, "__name__", None)
    if name == "tp_forward" and package_of(forward) == "transformers":
        return inspect.getclosurevars(forward).nonlocals.get("original_forward")
    return None


def _inside_trl(forward: Any) -> Any:
    """TRL's `forward` is the model's own, unless its trainer asks for a loss."""
    function = _function_of(forward)
    if getattr(function, "__globals__", {}).get("__name__", "").startswith("trl."):
        return inspect.getclosurevars(function).nonlocals.get("original_forward")
    return None


def _is_hub_kernel(cls: type, function: Any) -> bool:
    """As earlier versions of `kernels` leave it: the method of a layer in a built kernel."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    return hasattr(cls, "kernel_layer_name") and "/build/torch" in file


def _state_of(module: nn.Module, cls: type[nn.Module]) -> Any:
    getstate: Any = cls.__getstate__
    # Parametrized modules refuse to be pickled, only because pickle cannot find their class.
    if getstate is nn.Module.__getstate__ or getstate.__module__ == "torch.nn.utils.parametrize":
        return vars(module)
    return getstate(module)


def _function_of(method: Any) -> Any:
    function = getattr(method, "__func__", None)
    while function is not None and (inner := original(function)):
        function = inner
    return function


def is_training_hook(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith(_TRAINING_HOOKS)


@per_class
def is_ordinary(cls: type) -> bool:
    """Whether it is a module, and one for `ModuleReducer`."""
    is_special = issubclass(cls, torch.jit.ScriptModule) or is_training_only(cls)
    return issubclass(cls, nn.Module) and not is_special


def stands_for_kernel(module: nn.Module) -> bool:
    return "forward" in vars(module) and accelerators.home_of(type(module).forward) == "kernels"


def keeps_children(cls: type[nn.Module]) -> bool:
    """Whether such a module is pickled with all its children, if it stands for no kernel."""
    has_own_way = _has_own_reduce(cls) or cls.__getstate__ is not nn.Module.__getstate__
    return is_ordinary(cls) and not has_own_way


def is_plain_class(cls: type[nn.Module]) -> bool:
    """Whether the pickle of such a module names the class, and depends on no code of the user's."""
    is_special = _is_users(cls) or _is_lightning(cls) or accelerators.kind_of(cls)
    return keeps_children(cls) and is_importable(cls) and not is_special


@per_class
def _has_own_reduce(cls: type) -> bool:
    return any(vars(base).keys() & {"__reduce__", "__reduce_ex__"} for base in cls.__mro__[:-1])


@per_class
def _is_users(cls: type) -> bool:
    return any(is_user_module(base.__module__) for base in cls.__mro__)


_is_lightning = per_class(lightning.is_lightning)
