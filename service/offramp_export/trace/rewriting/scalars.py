"""Sizes that a model computes in tensors, from settings that it keeps as tensors.

A codec may hold its stride in a buffer, and work out its padding with `torch.ceil`. torch.export
would know nothing of the result, nor of any size after it. So that arithmetic is followed in sizes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from offramp_export.internals.arguments import substituted
from offramp_export.model.tensors import named_tensors
from offramp_export.reference.observe import tensors_in

_EXACT = 2**23
"""PyTorch divides in float32. Below this, a quotient plus an integer still rounds as it should."""
_KEEPING_ROUNDING = frozenset({"ceil", "floor", "add", "radd", "sub", "rsub"})
_TAKING_SIZES = frozenset({"pad", "getitem", "narrow", "view", "reshape", "expand"})


def settings_of(model: nn.Module) -> dict[str, int]:
    """The integer scalars that are no part of its state dict."""
    saved = {
        id(buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if name not in getattr(module, "_non_persistent_buffers_set", ())
    }
    return {
        name: int(tensor)
        for name, tensor in named_tensors(model).items()
        if type(tensor) is Tensor and tensor.dtype == torch.int64 and id(tensor) not in saved
        if not tensor.dim()
    }


class _Ratio(NamedTuple):
    top: Any
    bottom: int = 1


def _on_tops(function: Callable[[Any, Any], Any]) -> Callable[[_Ratio, _Ratio], _Ratio]:
    """Of these functions, only a sum or a difference is given a fraction."""
    return lambda a, b: _Ratio(function(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _quotient(a: _Ratio, b: _Ratio) -> _Ratio | None:
    is_exact = type(b.top) is int and b.top > 0 and a.top < _EXACT
    return _Ratio(a.top, b.top) if is_exact else None


_UNARY: dict[str, Callable[[_Ratio], _Ratio]] = {
    "ceil": lambda a: _Ratio((a.top + a.bottom - 1) // a.bottom),
    "floor": lambda a: _Ratio(a.top // a.bottom),
}
_BINARY: dict[str, Callable[[_Ratio, _Ratio], _Ratio | None]] = {
    **dict.fromkeys(("add", "radd"), _on_tops(operator.add)),
    **dict.fromkeys(("mul", "rmul"), _on_tops(operator.mul)),
    **dict.fromkeys(("div", "truediv"), _quotient),
    **{name: _on_tops(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "sub": _on_tops(operator.sub),
    "rsub": _on_tops(lambda a, b: b - a),
    "floordiv": _on_tops(operator.floordiv),
    "maximum": _on_tops(torch.sym_max),
    "minimum": _on_tops(torch.sym_min),
}


class KnownScalars(TorchFunctionMode):
    def __init__(self, model: nn.Module, settings: Mapping[str, int]) -> None:
        super().__init__()
        self._model, self._settings = model, settings

    def __enter__(self) -> Any:
        tensors = named_tensors(self._model)  # By now the exporter has put its own in their place.
        self._own = WeakIdKeyDictionary({tensors[name]: n for name, n in self._settings.items()})
        self._known = WeakIdKeyDictionary()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def _ratio(self, value: Any) -> _Ratio | None:
        if not isinstance(value, Tensor):
            return _Ratio(value) if type(value) in (int, SymInt) else None
        if value in self._own:
            return _Ratio(self._own[value])
        ratio, version = self._known.get(value, (None, None))
        return ratio if ratio and version == value._version else None

    def _number(self, tensor: Tensor) -> Any:
        ratio = self._ratio(tensor)
        return ratio.top if ratio and tensor.dtype == torch.int64 else tensor

    def _by_value(self, tensor: Tensor) -> Tensor:
        """A graph that has assumed a setting's value must not take it as a weight too."""
        return torch.full((), self._own[tensor]) if tensor in self._own else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name == "get" or not any(map(self._ratio, tensors_in(args))):
            return func(*args, **kwargs)
        operands = list(map(self._ratio, args))
        if name == "bool" and (first := operands[0]) and func is Tensor.__bool__:
            return bool(first.top)
        if name in _TAKING_SIZES:
            args = (args[0], *substituted(args[1:], self._number, Tensor))
        result = func(*substituted(args, self._by_value, Tensor), **kwargs)
        if isinstance(result, Tensor) and (ratio := _follow(name, operands, kwargs, result)):
            self._known[result] = ratio, result._version
        return result


def _follow(name: str, operands: list[Any], kwargs: Any, result: Tensor) -> _Ratio | None:
    if name in ("to", "long") and operands[0] and result.dtype == torch.int64:
        return operands[0] if operands[0].bottom == 1 and _is_number(operands[0]) else None
    table: Mapping[str, Callable[..., _Ratio | None]] = _BINARY if operands[1:] else _UNARY
    if name not in table or kwargs or not all(each and _is_number(each) for each in operands):
        return None
    if sum(each.bottom != 1 for each in operands) > (name in _KEEPING_ROUNDING):
        return None  # In float32, 1 / 41 * 41 is below 1.
    return table[name](*operands)


def _is_number(ratio: _Ratio) -> bool:
    return type(ratio.top) in (int, SymInt)
