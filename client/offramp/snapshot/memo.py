"""A cache for questions about a class, which are asked for every module in every snapshot."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def per_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    # Bounded, because parametrization and notebooks make new classes without end.
    return functools.lru_cache(maxsize=4096)(function)
