"""Tells the user's own code, which travels, from a library's, which the worker must have."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import PurePath
from typing import Any

_ALWAYS_LIBRARIES = frozenset({"offramp", "torch", "numpy", *sys.builtin_module_names})
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
_verdicts: dict[str, tuple[object, bool]] = {}


def is_user_file(path: str) -> bool:
    file = PurePath(path)
    return not (
        {"site-packages", "dist-packages"}.intersection(file.parts)
        or any(map(file.is_relative_to, _STANDARD_LIBRARY))
        or path.endswith(tuple(EXTENSION_SUFFIXES))
    )


def is_user_module(name: object) -> bool:
    if not isinstance(name, str):
        return False
    module = sys.modules.get(name)
    known = _verdicts.get(name)
    if known is None or known[0] is not module:
        known = _verdicts[name] = module, _judge(name, module)
    return known[1]


def is_user_globals(namespace: Mapping[str, Any]) -> bool:
    """Whether a function with these globals is the user's. They need not be a module's."""
    name = namespace.get("__name__")
    return is_user_module(name) or not is_imported(namespace)


def is_imported(namespace: Mapping[str, Any]) -> bool:
    return getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace


def is_importable(value: Any) -> bool:
    """Whether the worker finds this class or function under its name, in a library."""
    name = getattr(value, "__module__", None)
    if name is None or is_user_module(name):
        return False
    found: Any = sys.modules.get(name)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _judge(name: str, module: object) -> bool:
    package, _, rest = name.partition(".")
    if name in ("__main__", "__mp_main__"):
        return True
    if package in _ALWAYS_LIBRARIES:
        return False
    namespace = getattr(module, "__dict__", {})
    if isinstance(file := namespace.get("__file__"), str):
        return is_user_file(file)
    if folders := list(namespace.get("__path__") or ()):
        return any(map(is_user_file, folders))
    return is_user_module(package) if rest else package not in sys.stdlib_module_names
