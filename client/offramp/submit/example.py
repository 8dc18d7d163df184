"""Runs an example on the live model, for its result, and leaves training as it was."""

from __future__ import annotations

import operator
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.weights import wrappers
from offramp.submit.calls import unobserved
from offramp.submit.recording import Recorder
from offramp.submit.watching import Samples


def run_example(model: nn.Module, samples: Samples, written: Call | None, *, alone: bool) -> str:
    """Give `samples` the result for the written example, or else for the recorded one.

    With `alone`, other ranks are not making this call, so it must not enter a collective.
    Returns why there is no result, if there is none.
    """
    call = written or samples.example()
    samples.of_example = None
    if call is None:
        return "no call has been recorded"
    inner = wrappers.inner_module(model)
    method = operator.attrgetter(samples.method)(inner)
    if samples.method == "forward":
        method = inner if alone else model  # DDP's own `forward` broadcasts buffers.
    device = next((parameter.device for parameter in inner.parameters()), torch.device("cpu"))
    try:
        with _undisturbed(inner, device), ExitStack() as guards:
            if alone and dist.is_available() and dist.is_initialized():
                guards.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
            recorder = Recorder(
                model, ((), {}) if written else call, samples.max_bytes, samples.max_bytes
            )
            args, kwargs = map_tensors(call, lambda tensor: tensor.to(device, copy=True))
            # Watches must not take this call for one of the user's.
            with unobserved():
                result = method(*args, **kwargs)
            samples.keep_result(recorder.finish(samples.method, result))
    except Exception as error:
        return f"running it raised {error!r}"
    return ""


@contextmanager
def _undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    generators = random.getstate(), np.random.get_state()
    devices = [device] if device.type == "cuda" else []
    try:
        with (
            torch.random.fork_rng(devices),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),  # Or a new shape would be compiled for.
        ):
            if any(was_training for _, was_training in modes):
                model.eval()
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for module, was_training in modes:  # Parents come first, and `train` sets all below them.
            if module.training != was_training:
                module.train(was_training)


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"The model makes a collective ({func}), and only one rank runs it.")
        return func(*args, **(kwargs or {}))
