"""Runs an example on the live model, for its result, and leaves training as it was."""

from __future__ import annotations

import itertools
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from offramp.snapshot import labels, prompts
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.weights import wrappers
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit.calls import unobserved
from offramp.submit.recording import Recorder, Recording
from offramp.submit.watching import Samples

_LARGEST_BUFFER = 2**24
"""A larger one is a frozen weight, and is not copied."""


def run_example(
    model: nn.Module,
    samples: Samples,
    written: Call | None,
    *,
    alone: bool,
    weights: Mapping[str, Tensor] | None = None,
) -> str:
    """Give `samples` the result for the written example, a recorded one, or else a made-up one.

    With `alone`, other ranks are not making this call, so it must not enter a collective.
    `weights` stand in for the model's own, by key. Returns why there is no result, if so.
    """
    call, samples.of_example = written or samples.example(), None
    try:
        owner, name = wrappers.located(model, samples.method)
        inner = wrappers.inner_module(owner)
        found = prompts.pretrained(inner) if alone and name == "forward" else None
        if call is None and not (found and found.can_generate()):
            return "no call has been recorded"
        with (
            undisturbed(Inventory.of(model), weights or {}),
            no_collectives() if alone else nullcontext(),
        ):
            call = call or ((), prompts.made_up_call(found))
            result = _record(model, samples, call, is_written=written is not None, alone=alone)
            if result.is_only_loss:
                call = labels.removed(inner, name, call, result.sample.labels)
                result = _record(model, samples, call, is_written=False, alone=alone)
    except Exception as error:
        return f"running the example raised {error!r}"
    finally:
        for module in model.modules():
            if hasattr(type(module), "reshard"):  # FSDP's root would keep its gathered weights.
                module.reshard()  # type: ignore[operator]
    inventory = replace(Inventory.of(model), earlier=weights or {})
    samples.keep_result(Recording.of(result, inventory), is_example=call is samples.example())
    return ""


def _record(
    model: nn.Module, samples: Samples, call: Call, *, is_written: bool, alone: bool
) -> RecordedCall:
    owner, name = wrappers.located(model, samples.method)
    if alone:  # DDP's own `forward` broadcasts buffers.
        owner = wrappers.inner_module(owner)
    method = owner if name == "forward" else getattr(wrappers.inner_module(owner), name)
    parameters = itertools.chain(owner.parameters(), model.parameters())
    device = next((parameter.device for parameter in parameters), torch.device("cpu"))

    def record(in_float32: bool) -> RecordedCall:
        recorder = Recorder(
            model, ((), {}) if is_written else call, samples.max_bytes, samples.max_bytes
        )
        # Watches must not take this call for one of the user's.
        with unobserved(), _Float32() if in_float32 else nullcontext():
            args, kwargs = map_tensors(call, lambda tensor: tensor.to(device, copy=True))
            result = method(*args, **kwargs)
        return recorder.recorded(samples.method, result, samples.labels, in_float32=in_float32)

    if alone and any(parameter.dtype == torch.bfloat16 for parameter in model.parameters()):
        with suppress(Exception):  # Some kernels, such as flash attention, take no float32.
            return record(in_float32=True)
    return record(in_float32=False)


class _Float32(TorchFunctionMode):
    """Computes in float32, as the files will. In bfloat16 rounding can hide any difference."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype == torch.bfloat16 else value
            return torch.float32 if value is torch.bfloat16 else value

        if getattr(func, "__name__", "") in (
            "__get__",
            "__getitem__",
            "size",
        ):  # These need no copy of a weight.
            result = func(*args, **(kwargs or {}))
            return torch.float32 if result is torch.bfloat16 else result
        func = Tensor.float if func is Tensor.bfloat16 else func
        return func(*tree_map(widened, args), **tree_map(widened, kwargs or {}))


@contextmanager
def undisturbed(inventory: Inventory, weights: Mapping[str, Tensor]) -> Iterator[None]:
    model = wrappers.inner_module(inventory.model)
    modes = [(module, module.training) for module in model.modules()]
    generators = random.getstate(), np.random.get_state()
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as stack:
        stack.callback(random.setstate, generators[0])
        stack.callback(np.random.set_state, generators[1])
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # Or a compiled model would be compiled anew.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for prefix, module in inventory.modules.items():
            for holder in (module._parameters, module._buffers):
                for name, own in holder.items() if weights else ():
                    if own is not None and (other := weights.get(prefix + name, own)) is not own:
                        stack.callback(holder.__setitem__, name, own)  # type: ignore[arg-type]
                        holder[name] = other.to("cpu" if own.is_meta else own.device)  # type: ignore[assignment]
            if module._buffers:
                stack.enter_context(_buffers_kept(module))
        stack.callback(_set_modes, modes)
        if any(was_training for _, was_training in modes):
            model.eval()
        yield


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, was_training in modes:  # Parents come first, and `train` sets all below them.
        if module.training != was_training:
            module.train(was_training)


@contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    buffers, attributes = dict(module._buffers.items()), dict(vars(module))
    plain = (t for t in buffers.values() if type(t) is Tensor and t.layout is torch.strided)
    copies = [(tensor, tensor.clone()) for tensor in plain if tensor.numel() <= _LARGEST_BUFFER]
    try:
        yield
    finally:
        if any(module._buffers[name] is not tensor for name, tensor in buffers.items()):
            vars(module).update(attributes)  # A cache's length must go back with the cache.
            for name, tensor in buffers.items():
                module._buffers[name] = tensor
        for tensor, copy in copies:
            if tensor.shape != copy.shape:
                tensor.data = copy
            elif not tensor.is_meta and not torch.equal(tensor, copy):
                tensor.data.copy_(copy)


@contextmanager
def no_collectives() -> Iterator[None]:
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    refusal = RuntimeError("The model makes a process group, and only one rank runs it.")
    with (
        mock.patch.object(dist.distributed_c10d, "_new_group_with_tag", side_effect=refusal),
        _NoCollectives(),  # type: ignore[no-untyped-call]
    ):
        yield


class _NoCollectives(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"The model makes a collective ({func}), and only one rank runs it.")
        return func(*args, **(kwargs or {}))
