"""What makes an export meaningless whatever the route, found by running the model eagerly."""

from __future__ import annotations

import pickle
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from offramp.errors import RebuildError
from offramp_export.internals.widened import as_held
from offramp_export.model.signature import Tensors
from offramp_export.model.tensors import named_tensors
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
                "It needs CUDA itself, or names another device, and exports run on the CPU. Take "
                "the device from an input or a weight, and call `torch.cuda` only `if x.is_cuda`."
            )
            raise refusal_for(error, "hard_coded_device", f"{method}()", advice) from error
        subject = f"On {occasion}, in eval mode on the CPU, {method}()"
        raise refusal_for(error, "forward_failed", subject) from error


def check_weights(model: nn.Module, read: set[int]) -> list[str]:
    """Raises if one that the example read is not finite. Returns a warning of any others."""
    broken = {name: t for name, t in named_tensors(model).items() if _is_broken(name, t)}
    if used := [name for name, tensor in broken.items() if address(tensor) in read]:
        raise Refusal(
            "non_finite_weights",
            f"NaN or infinity in {some(used)}: weights must be finite. Training has diverged, or "
            "a batch overflowed: export an earlier step.",
        )
    unused = [name for name, tensor in broken.items() if isinstance(tensor, nn.Parameter)]
    warning = f"There is NaN or infinity in {some(unused)}, which the example did not use."
    return [warning] if unused else []


def _is_broken(name: str, tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor.layout != torch.strided or tensor.element_size() == 1:
        return False
    if as_held(tensor).sum().isfinite():
        return False
    if ".running_" in f".{name}":
        return not tensor.isfinite().all()
    # Masks hold -inf, and bounds kept in a buffer hold either infinity.
    return bool(
        tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isposinf().any())
    )


def check_outputs(names: Sequence[str], outputs: Tensors, *, may_be_infinite: bool) -> None:
    if not outputs:
        raise Refusal("bad_outputs", "The model returns no tensor, so there is nothing to export.")
    for name, output in zip(names, outputs, strict=True):
        if not output.is_floating_point() or output.sum().isfinite():
            continue
        # Masked logits are -inf.
        overflows = not may_be_infinite and output.isposinf().any()
        if output.isnan().any() or overflows or not output.isfinite().any():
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


def stateful(method: str, names: Sequence[str]) -> Refusal:
    return Refusal(
        "stateful",
        f"{method}() is stateful: in eval mode it mutates {some(names)}, so a result can depend "
        f"on the calls before it. {_NO_STATE}update it only `if self.training`.",
    )


def not_deterministic(method: str, source: str) -> Refusal:
    return Refusal(
        "random_output",
        f"{method}() is not deterministic in eval mode: it draws random numbers from {source}, so "
        "no artifact can be compared with it. Draw only `if self.training`, or take the noise as "
        "an input.",
    )
