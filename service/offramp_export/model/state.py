"""Finding and undoing what a call does to a model, such as enlarging a table or caching a grid."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from offramp.snapshot.nesting import leaves
from offramp.snapshot.origin import is_user_module
from offramp_export.internals import unobserved

_MODULE_OWN = frozenset(vars(nn.Module()))
_DEPTH = 3
_LONGEST = 1000
"""A longer container is data, such as a vocabulary."""
_LARGEST = 2**20
"""A larger tensor is not copied, so a write into it is not undone."""
_MISSING = object()
_HOOKS = operator.attrgetter("_forward_pre_hooks", "_forward_hooks")


@dataclass(frozen=True)
class Variable:
    name: str
    holder: dict[Any, Any]
    key: Any
    is_buffer: bool


class State:
    """A model's variables as they are now. Leaving a `with` block puts them back.

    They are its modules' attributes and buffers, what those hold, and the class attributes and
    globals of the user's own modules.
    """

    def __init__(self, model: nn.Module) -> None:
        self._seen: set[int] = set()
        self._holders: list[tuple[str, Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._hooks: list[tuple[dict[int, Any], dict[int, Any]]] = []
        self._buffers: set[int] = set()
        self._writes: dict[int, int] = {}
        with unobserved():
            self._keep_modules(model)

    def _keep_modules(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            prefix = f"{name}." if name else ""
            for holder in (vars(module), module._buffers, module._parameters, module._modules):
                self._keep(prefix, holder, _DEPTH)
            # Code that installs a hook at its first call notes that in an attribute. Undoing only
            # one of the two would have it install the hook twice, or never.
            self._hooks += [(each, each.copy()) for each in _HOOKS(module)]
            self._buffers.add(id(module._buffers))
            if is_user_module((cls := type(module)).__module__):
                self._keep(f"{cls.__name__}.", cls, _DEPTH - 1)
                forward = inspect.getattr_static(cls, "forward", None)
                if is_user_module(getattr(forward, "__module__", None)):
                    self._keep("", getattr(forward, "__globals__", None), _DEPTH - 1)

    def _keep(self, prefix: str, holder: Any, depth: int) -> None:
        if id(holder) in self._seen or not issubclass(type(holder), dict | list | type):
            return
        self._seen.add(id(holder))
        if not isinstance(holder, type) and len(holder) > _LONGEST:
            return
        content = _content(holder)
        self._holders.append((prefix, holder, content))
        for key, value in content.items():
            kind = type(value)
            if issubclass(kind, Tensor):
                self._keep_tensor(value)
            elif not depth or key in _MODULE_OWN or (isinstance(key, str) and key[:2] == "__"):
                continue
            elif kind is list or issubclass(kind, dict):
                self._keep(f"{prefix}{key}.", value, depth - 1)
            elif _is_helper(kind):
                self._keep(f"{prefix}{key}.", object.__getattribute__(value, "__dict__"), depth - 1)

    def _keep_tensor(self, tensor: Tensor) -> None:
        self._writes[id(tensor)] = _writes(tensor)
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_cpu
        if is_plain and not tensor.is_nested and id(tensor) not in self._seen:
            self._seen.add(id(tensor))
            copy = tensor.clone() if tensor.numel() <= _LARGEST else None
            self._tensors.append((tensor, tensor.data, copy))

    def replaced(self) -> tuple[str, ...]:
        """The variables that hold other tensors by now."""
        return tuple(
            f"{prefix}{key}" if isinstance(key, str) else prefix.rstrip(".")
            for prefix, holder, content in self._holders
            for key, value in _content(holder).items()
            if value is not content.get(key, _MISSING) and _holds_data(value)
        )

    def changes(self) -> list[Variable]:
        """The numbers, tensors and lists that have other values by now."""
        copies = {id(tensor): copy for tensor, _, copy in self._tensors}
        lengths = {id(holder): len(content) for _, holder, content in self._holders}

        def has_changed(before: Any, now: Any) -> bool:
            if type(now) in (int, float):
                return type(before) not in (int, float) or (before is not now and before != now)
            if type(now) is list:
                return lengths.get(id(before), len(now)) != len(now)
            if not isinstance(now, Tensor) or now.layout != torch.strided or now.is_meta:
                return False
            if (copy := copies.get(id(before))) is None and before is now:
                return _writes(now) != self._writes.get(id(now))
            return not _is_equal(before if copy is None else copy, now)

        return [
            Variable(f"{prefix}{key}", holder, key, id(holder) in self._buffers)
            for prefix, holder, content in self._holders
            if isinstance(holder, dict)
            for key, now in _content(holder).items()
            if has_changed(content.get(key), now)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for _, holder, content in self._holders:
            now = _content(holder)
            if len(now) != len(content) or any(
                now.get(k, _MISSING) is not v for k, v in content.items()
            ):
                _put_back(holder, content, now)
        for hooks, before in self._hooks:
            if hooks.keys() != before.keys():
                hooks.clear()
                hooks.update(before)
        with unobserved():
            for tensor, data, copy in self._tensors:
                if not tensor.is_set_to(data):
                    tensor.data = data
                if copy is not None and not torch.equal(data, copy) and not _is_expanded(data):
                    data.copy_(copy)


def _writes(tensor: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(tensor) or tensor.is_inference() else tensor._version


def _is_equal(before: Any, now: Tensor) -> bool:
    if not isinstance(before, Tensor) or (before.shape, before.dtype) != (now.shape, now.dtype):
        return False
    return torch.equal(before, now) or bool(((before == now) | (before != before)).all())


def _is_helper(kind: type) -> bool:
    """Whether it is a plain class of the user's, whose instances have attributes."""
    has_attributes = kind.__dictoffset__ and not issubclass(kind, nn.Module | type)
    return bool(has_attributes) and is_user_module(kind.__module__)


def _content(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, type):
        return dict(vars(holder))
    return dict(enumerate(holder)) if isinstance(holder, list) else dict(dict.items(holder))


def _put_back(holder: Any, content: dict[Any, Any], now: dict[Any, Any]) -> None:
    if isinstance(holder, list):
        holder[:] = content.values()
        return
    is_class = isinstance(holder, type)
    remove: Callable[..., None] = delattr if is_class else type(holder).__delitem__
    assign: Callable[..., None] = setattr if is_class else type(holder).__setitem__
    for key in now.keys() - content.keys():
        remove(holder, key)
    for key, value in content.items():
        if now.get(key, _MISSING) is not value:
            assign(holder, key, value)


def _holds_data(value: Any) -> bool:
    """A size is a scalar tensor under a trace, and is no cached data."""
    items = (leaf for _, leaf in leaves(value)) if type(value) in (tuple, list, dict) else [value]
    return any(isinstance(item, Tensor) and item.dim() for item in items)


def _is_expanded(tensor: Tensor) -> bool:
    return 0 in tensor.stride()
