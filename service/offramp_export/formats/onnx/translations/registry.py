"""The two ways to supply an operator: in ONNX nodes, or in other PyTorch operators.

A function takes the operator's arguments, under the names in its schema. It returns
`NotImplemented` for a call that the stock exporter should handle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

TRANSLATIONS: dict[str, Callable[..., Any]] = {}
LEGACY: dict[str, Callable[..., Any]] = {}
"""Those for the routes built on TorchScript. One function takes all overloads of its operator."""
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
ON_COMPLEX: dict[str, Callable[..., Any]] = {}
"""Decompositions for calls that take or make complex numbers. Each gets the operator first."""


def translates(*operators: str, legacy: bool = False) -> Callable[[Function], Function]:
    """Register a function that builds ONNX nodes.

    Args:
        operators: Names with their overload, such as `aten::sort.stable`.
        legacy: Use it in the routes built on TorchScript too. There its arguments have no sizes,
            and may have no dtype or rank.
    """

    def register(function: Function) -> Function:
        for table in (TRANSLATIONS, LEGACY) if legacy else (TRANSLATIONS,):
            table.update(dict.fromkeys(operators, function))
        return function

    return register


def decomposes(*operators: str) -> Callable[[Function], Function]:
    """Register a function that computes the operators from others, in PyTorch."""

    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register
