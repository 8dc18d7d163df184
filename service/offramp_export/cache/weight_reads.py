"""Finds where Python takes a value out of a weight. A graph would keep that step's value."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from offramp_export.reference.observe import tensors_in
from offramp_export.refusal import place

_TO_PYTHON = frozenset(
    """
    __bool__ __int__ __float__ __complex__ __index__ __contains__ __array__ __dlpack__
    item tolist numpy equal allclose is_nonzero
    """.split()  # noqa: SIM905
)
# Exporters may lose track of a weight that passes through these, and keep a copy of its value.
_UNTRACED = frozenset(
    "tensor as_tensor asarray new_tensor as_subclass __deepcopy__".split()  # noqa: SIM905
)
_ONLY_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_NO_VALUES = ("new_zeros", "new_ones", "new_empty", "new_full", "_like")


class WeightReads(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.first = ""
        """The first weight whose value, or a value computed from it, Python read; and the line."""
        self.used: set[str] = set()
        """The weights that any operation computed with."""
        self._sources = WeakTensorKeyDictionary({tensor: name for name, tensor in weights.items()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__
        given = list(tensors_in((args, *(kwargs or {}).values())))
        given = given[:1] if name in _ONLY_FIRST else given
        given = given[1:] if name == "new_tensor" else given
        sources = [self._sources[tensor] for tensor in given if tensor in self._sources]
        if not sources or name.endswith(_NO_VALUES):
            return result
        is_untraced = name in _UNTRACED or getattr(func, "__self__", None) is Tensor.data
        if name in _TO_PYTHON or (is_untraced and result is not given[0]):
            self.first = self.first or f"{sources[0]!r}{place()}"
        for tensor in tensors_in(args[0] if name == "__setitem__" else result):
            self.used.update(sources)
            self._sources.setdefault(tensor, sources[0])
        return result
