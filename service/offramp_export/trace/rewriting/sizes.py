"""Ways of writing a size that torch.export would take too literally."""

from __future__ import annotations

from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from offramp_export.trace.rewriting.signal import istft


def symbolic(builtin: Any, argument: Any) -> SymInt | None:
    """What `len` or `int` would give, if that depends on a dynamic axis."""
    if builtin is len and isinstance(argument, Tensor) and argument.dim():
        argument = argument.shape[0]
    elif builtin is not int:
        return None
    return torch.sym_int(argument) if isinstance(argument, SymInt | torch.SymFloat) else None


class SizeIdioms(TorchFunctionMode):
    def __init__(self, *, divides: bool) -> None:
        """With `divides`, `torch.div` of two sizes gives a size, as it does under a tracer."""
        super().__init__()
        self._divides = divides

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        mode = (
            self._divides and func is torch.div and len(args) == 2 and kwargs.get("rounding_mode")
        )
        are_sizes = mode and all(isinstance(each, int | SymInt) for each in args)
        if are_sizes and (mode == "floor" or (args[0] >= 0 and args[1] > 0)):
            return args[0] // args[1]
        if func is torch.istft and not kwargs.get("return_complex"):
            return istft(*args, **kwargs)
        if func in (Tensor.squeeze, torch.squeeze) and args and _is_idle(*args, *kwargs.values()):
            return args[0]
        if func is Tensor.__getitem__:
            args = args[0], _from_the_start(*args)
        return func(*args, **kwargs)


def _is_idle(tensor: Tensor, dim: Any = None, *_: Any) -> bool:
    """Whether `squeeze` leaves a dynamic axis, as ONNX's does not. That is a branch on its size."""
    size = tensor.shape[dim] if type(dim) is int and tensor.dim() else None
    return isinstance(size, SymInt) and size.node.has_hint() and bool(size > 1)


def _from_the_start(tensor: Tensor, key: Any) -> Any:
    """In `if pad: x = x[:-pad]`, the slice then also does what the other side of the branch does.

    That side's sizes are probed like those of any branch.
    """
    parts = key if isinstance(key, tuple) else (key,)
    if not all(part is ... or isinstance(part, slice | int) for part in parts):
        return key

    def counted(at: int, part: Any) -> Any:
        stop = getattr(part, "stop", None)
        if not isinstance(stop, SymInt) or not statically_known_true(-stop > 0):
            return part
        size = tensor.shape[at - len(parts) if ... in parts[:at] else at]
        return slice(part.start, torch.sym_max(size + stop, 0), part.step)

    return tuple(counted(at, part) for at, part in enumerate(parts))
