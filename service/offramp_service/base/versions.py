"""The versions that decide what this machine can convert, found without importing any."""

from __future__ import annotations

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("offramp", "torch", "onnx", "onnxruntime"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
