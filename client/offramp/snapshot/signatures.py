"""A function's parameters, without running its annotations."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    import annotationlib

    # They are computed when they are read, and may name what is imported only for type checking.
    _UNEVALUATED["annotation_format"] = annotationlib.Format.STRING


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_UNEVALUATED)
