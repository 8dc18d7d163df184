"""Operators that the stock exporters lack, or translate wrongly for some inputs.

Each module has one family, and registers it when it is imported.
"""

from offramp_export.formats.onnx.translations import (  # noqa: F401
    arithmetic,
    attention,
    complex,
    cumulative,
    indexing,
    linalg,
    polynomials,
    pooling,
    products,
    recurrent,
    resizing,
    sizes,
    sorting,
    special,
)
from offramp_export.formats.onnx.translations.registry import (
    DECOMPOSITIONS,
    LEGACY,
    ON_COMPLEX,
    TRANSLATIONS,
)

__all__ = ["DECOMPOSITIONS", "LEGACY", "ON_COMPLEX", "TRANSLATIONS"]
