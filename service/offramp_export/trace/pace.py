"""Gives up on axes that nobody asked for, where they would cost many times the export's time."""

from __future__ import annotations

import time
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from offramp_export.internals.symbolic import terms_of
from offramp_export.refusal import TooSlow

# Of the processor's time. A step of an ordinary export takes about 3 ms.
_FIRST_SECONDS, _STEP_SECONDS = 7, 0.006
_SECOND_TRY_SECONDS = 15
_MOST_TERMS = 60
"""Strides leave a size with under 30. Padding to a window doubles them, in every layer."""


class Hurry:
    """Lasts through all the attempts at such axes."""

    def __init__(self) -> None:
        self._began = time.thread_time()
        self._has_traced = False

    def before_tracing(self) -> None:
        """The first attempt is always made, and another only if those before it were quick."""
        if self._has_traced and time.thread_time() > self._began + _SECOND_TRY_SECONDS:
            raise TooSlow
        self._has_traced = True


class Pace(TorchFunctionMode):
    """Ends an export whose symbolic sizes have grown so tangled that each step takes long."""

    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.thread_time() + _FIRST_SECONDS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._deadline += _STEP_SECONDS
        result = func(*args, **(kwargs or {}))
        sizes = result.shape if isinstance(result, Tensor) and not result.is_nested else ()
        if time.thread_time() > self._deadline or any(terms_of(n) > _MOST_TERMS for n in sizes):
            raise TooSlow
        return result
