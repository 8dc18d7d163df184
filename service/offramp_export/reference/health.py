"""What makes an export meaningless whatever the route, found by running the model eagerly."""

from __future__ import annotations

import inspect
import pickle
import random
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offramp.errors import RebuildError
from offramp.snapshot.origin import origin
from offramp_export.model.prepare import named_tensors
from offramp_export.model.signature import Tensors
from offramp_export.reference.observe import address
from offramp_export.refusal import Refusal, frames_of, refusal_for, some, summary

_ACCELERATOR = re.compile(r"\b(cuda|nvidia|mps|xpu)\b", re.IGNORECASE)
_NO_STATE = "An artifact keeps no state between calls: pass it in and return it, or "


@contextmanager
def explaining_failures(method: str, occasion: str) -> Iterator[None]:
    """Turn an error from an input that the user chose into a refusal."""
    try:
        yield
    except (Refusal, RebuildError, MemoryError):
        raise
    except ModuleNotFoundError as error:
        advice = "Install the package in the worker's environment, then retry the job."
        raise refusal_for(error, "missing_package", f"{method}()", advice) from error
    except Exception as error:
        if _ACCELERATOR.search(summary(error)) or any(
            frame.filename.endswith("torch/cuda/__init__.py") for frame in frames_of(error)
        ):
            advice = (
                "It asks for CUDA or another device by name, and exports run on the CPU. Take the "
                "device from an input or a weight, as in `.to(x.device)`."
            )
            raise refusal_for(error, "hard_coded_device", f"{method}()", advice) from error
        subject = f"On {occasion}, in eval mode on the CPU, {method}()"
        raise refusal_for(error, "forward_failed", subject) from error


def check_weights(model: nn.Module, read: set[int], warn: Callable[[str], None]) -> None:
    broken = {name: t for name, t in named_tensors(model).items() if _is_broken(name, t)}
    if used := [name for name, tensor in broken.items() if address(tensor) in read]:
        raise Refusal(
            "non_finite_weights",
            f"NaN or infinity in {some(used)}: weights must be finite. Training has diverged, or "
            "a batch overflowed: export an earlier step.",
        )
    if unused := [name for name, tensor in broken.items() if isinstance(tensor, nn.Parameter)]:
        warn(f"There is NaN or infinity in {some(unused)}, which the example did not use.")


def _is_broken(name: str, tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor.layout != torch.strided or tensor.element_size() == 1 or tensor.sum().isfinite():
        return False
    if ".running_" in f".{name}":
        return not tensor.isfinite().all()
    # Masks hold -inf, and bounds kept in a buffer hold either infinity.
    return bool(
        tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isposinf().any())
    )


def check_outputs(names: Sequence[str], outputs: Tensors) -> None:
    if not outputs:
        raise Refusal("bad_outputs", "The model returns no tensor, so there is nothing to export.")
    for name, output in zip(names, outputs, strict=True):
        if not output.is_floating_point() or output.sum().isfinite():
            continue
        # Masked logits are -inf.
        if output.isnan().any() or output.isposinf().any() or not output.isfinite().any():
            raise Refusal(
                "non_finite_output",
                f"The output {name!r} holds NaN or infinity for the example, already in PyTorch. "
                "Look for such values in the example, a division by zero or a log of zero.",
            )


def random_states() -> dict[str, bytes]:
    return {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "Python's random module": pickle.dumps(random.getstate()),
        "numpy.random": pickle.dumps(np.random.get_state()),
    }


@dataclass(frozen=True)
class Slot:
    """A variable in which a model could keep state."""

    holder: dict[str, Any]
    key: str
    value: Any
    is_buffer: bool = False


def read_state(model: nn.Module) -> dict[str, Slot]:
    """A copy of the model's buffers and numbers, and of the numbers among its code's globals."""
    slots = {}
    namespaces = {}
    for prefix, module in model.named_modules():
        dot = f"{prefix}." if prefix else ""
        for key, buffer in module._buffers.items():
            if buffer is not None and not nn.parameter.is_lazy(buffer):
                slots[dot + key] = Slot({}, key, buffer.clone(), is_buffer=True)
        for key, parameter in module._parameters.items():
            if parameter is not None:
                slots[dot + key] = Slot({}, key, ("writes", parameter._version))
        slots.update(_plain_slots(dot, vars(module)))
        forward = inspect.getattr_static(type(module), "forward", None)
        if (code := getattr(forward, "__code__", None)) and origin(code.co_filename) == "user":
            namespaces[code.co_filename] = forward.__globals__
    for namespace in namespaces.values():
        slots.update(_plain_slots(f"{namespace.get('__name__')}.", namespace))
    return slots


def _plain_slots(prefix: str, holder: dict[str, Any]) -> Iterator[tuple[str, Slot]]:
    for key, value in holder.items():
        if type(value) in (int, float):
            yield prefix + key, Slot(holder, key, value)
        elif type(value) is Tensor:
            yield prefix + key, Slot(holder, key, value.clone())
        elif type(value) is list:
            yield prefix + key, Slot(holder, key, ("length", len(value)))


def changes(before: dict[str, Slot], after: dict[str, Slot]) -> dict[str, Slot]:
    return {
        name: slot
        for name, slot in after.items()
        if name not in before or not _same(before[name].value, slot.value)
    }


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) != isinstance(second, Tensor):
        return False
    if not isinstance(first, Tensor):
        return first is second or bool(first == second)
    if first.layout != torch.strided or first.is_meta:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first != first)).all())


def stateful(method: str, names: Sequence[str]) -> Refusal:
    what = some(names) if names else "something outside the model's own attributes"
    return Refusal(
        "stateful",
        f"{method}() is stateful: in eval mode it mutates {what}, so a result can depend on the "
        f"calls before it. {_NO_STATE}update it only `if self.training`.",
    )


def not_deterministic(method: str, source: str) -> Refusal:
    return Refusal(
        "random_output",
        f"{method}() is not deterministic in eval mode: it draws random numbers from {source}, so "
        "no artifact can be compared with it. Draw only `if self.training`, or take the noise as "
        "an input.",
    )
