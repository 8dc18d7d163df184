"""The modules that training puts around a model, and the way past them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from offramp.snapshot.memo import per_class

# By name, so that looking for a wrapper never imports its library.
_INNER = {
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.optim.swa_utils.AveragedModel": "module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": (
        "_fsdp_wrapped_module"
    ),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.CheckpointWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.OffloadWrapper": (
        "_checkpoint_wrapped_module"
    ),
    "lightning.fabric.wrappers._FabricModule": "_forward_module",
    "lightning_fabric.wrappers._FabricModule": "_forward_module",
    "deepspeed.runtime.engine.DeepSpeedEngine": "module",
}

PRIVATE_SEGMENTS = frozenset(name for name in _INNER.values() if name.startswith("_"))
"""Parts of a state-dict key that only a wrapper can have put there."""


@per_class
def inner_name(cls: type) -> str | None:
    """The child that holds the real model, if `cls` is a wrapper."""
    for base in cls.__mro__:
        if name := _INNER.get(f"{base.__module__}.{base.__qualname__}"):
            return name
        if "forward" in vars(base):
            return None  # A subclass with its own forward is a model in its own right.
    return None


def layers(module: nn.Module) -> Iterator[nn.Module]:
    """The module's wrappers from the outside in, and last the module that they wrap."""
    yield module
    while name := inner_name(type(module)):
        inner = module._modules[name]
        assert inner is not None
        module = inner
        yield module


def inner_module(module: nn.Module) -> nn.Module:
    *_, inner = layers(module)
    return inner


def located(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that has a method, and the method's name. A submodule's path means `forward`."""
    found: Any = model
    for step in path.split("."):
        if not isinstance(owner := found, nn.Module):
            raise AttributeError(f"{type(owner).__name__} is no module.")
        found = getattr(inner_module(owner), step)
    if isinstance(found, nn.Module):
        return found, "forward"
    # A PEFT model hands out the methods of the one inside it.
    bound = getattr(found, "__self__", None)
    is_lent = isinstance(bound, nn.Module) and bound is not inner_module(owner)
    is_lent = is_lent and step != "forward" and hasattr(type(bound), step)
    return bound if is_lent else owner, step  # type: ignore[return-value]


def walk(model: nn.Module) -> Iterator[tuple[str, tuple[nn.Module, ...]]]:
    """Each module's `layers`, with the prefix that its keys have without the wrappers."""
    ahead = [("", model)]
    while ahead:
        prefix, module = ahead.pop()
        found = tuple(layers(module)) if inner_name(type(module)) else (module,)
        yield prefix, found
        if children := found[-1]._modules:
            named = [(f"{prefix}{name}.", c) for name, c in children.items() if c is not None]
            ahead += reversed(named)


def unwrapped_key(model: nn.Module, key: str) -> str | None:
    """A state-dict key without the wrappers' segments, or None if the entry is a wrapper's own."""
    segments = [segment for segment in key.split(".") if segment not in PRIVATE_SEGMENTS]
    kept: list[str] = []
    module: nn.Module | None = model
    while module is not None and segments:
        *wrappers, module = layers(module)
        for wrapper in wrappers:
            if len(segments) == 1 and segments[0] in wrapper._buffers:
                return None
            if len(segments) > 1 and segments[0] == inner_name(type(wrapper)):
                segments.pop(0)
        kept.append(segments.pop(0))
        module = child if isinstance(child := getattr(module, kept[-1], None), nn.Module) else None
    return ".".join(kept + segments)
