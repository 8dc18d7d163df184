"""Parameters and annotations, read alike in every version of Python."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    # Annotations are computed when they are read, and may name what only a type checker imports.
    from annotationlib import Format, get_annotations

    def signature_of(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.STRING)

    def annotations_of(owner: Any) -> dict[str, Any]:
        try:
            return get_annotations(owner)
        except Exception:
            return get_annotations(owner, format=Format.STRING)

else:
    signature_of, annotations_of = inspect.signature, inspect.get_annotations
