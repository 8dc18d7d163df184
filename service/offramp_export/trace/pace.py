"""Gives up an export whose symbolic sizes have grown so tangled that each step takes long."""

from __future__ import annotations

import time
from typing import Any

from torch.overrides import TorchFunctionMode

from offramp_export.refusal import TooSlow

# Of the processor's time. A step of an ordinary export takes about 3 ms.
_FIRST_SECONDS, _STEP_SECONDS = 7, 0.012


class Pace(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._deadline = time.thread_time() + _FIRST_SECONDS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._deadline += _STEP_SECONDS
        if time.thread_time() > self._deadline:
            raise TooSlow
        return func(*args, **(kwargs or {}))
