"""Tells the user's own code from a library's.

The user's code travels with a snapshot, is part of a graph's key, and is what error messages
point at. A library's must be installed on the worker.
"""

from __future__ import annotations

import functools
import json
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

Origin = Literal["user", "library", "runtime"]

_RUNTIME_PACKAGES = ("torch", "offramp", "offramp_export", "offramp_service")
# Found without importing torch, which a worker's own process never does.
_RUNTIME_FOLDERS = [
    folder
    for spec in filter(None, map(find_spec, _RUNTIME_PACKAGES))
    for folder in spec.submodule_search_locations or ()
]
_ALWAYS_LIBRARIES = frozenset({*_RUNTIME_PACKAGES, "numpy", *sys.builtin_module_names})
_TOO_LARGE_TO_TRAVEL = ("transformers", "diffusers", "sentence_transformers")
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
_GENERATED = ("<frozen ", "<eval_with_key")
_known: dict[str, tuple[object, bool]] = {}


@functools.lru_cache(maxsize=2**14)
def origin(path: str) -> Origin:
    """Whose code a file holds. The runtime is Python itself, torch and Offramp."""
    file = PurePath(path)
    if path.startswith(_GENERATED) or any(map(file.is_relative_to, _RUNTIME_FOLDERS)):
        return "runtime"
    if {"site-packages", "dist-packages"}.intersection(file.parts):
        return "library"
    if any(map(file.is_relative_to, _STANDARD_LIBRARY)):
        return "runtime"
    is_library = path.endswith(tuple(EXTENSION_SUFFIXES)) or _is_installed_elsewhere(file)
    return "library" if is_library else "user"


def _is_installed_elsewhere(file: PurePath) -> bool:
    """By `pip install --target`, or as an editable clone of a library that cannot travel."""
    roots = (root for root in (Path(each).absolute() for each in sys.path) if root in file.parents)
    is_recorded = any(file.relative_to(root).as_posix() in _recorded_in(root) for root in roots)
    return is_recorded or any(map(file.is_relative_to, _clones()))


@functools.cache
def _recorded_in(folder: Path) -> frozenset[str]:
    records = (
        each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)])
    )
    return frozenset(line.partition(",")[0] for text in records for line in text.splitlines())


@functools.cache
def _clones() -> list[Path]:
    found = (each for name in _TOO_LARGE_TO_TRAVEL for each in metadata.distributions(name=name))
    origins = (json.loads(each.read_text("direct_url.json") or "{}") for each in found)
    urls = (each["url"] for each in origins if each.get("dir_info", {}).get("editable"))
    roots = [Path(unquote(urlsplit(url).path)) for url in urls]
    return [
        root / inner / name
        for root in roots
        for inner in ("", "src")
        for name in _TOO_LARGE_TO_TRAVEL
    ]


def is_user_file(path: str) -> bool:
    return origin(path) == "user"


def is_user_module(name: object) -> bool:
    if not isinstance(name, str):
        return False
    module = sys.modules.get(name)
    known = _known.get(name)
    if known is None or known[0] is not module:
        known = _known[name] = module, _is_user_module(name, module)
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


def import_path(value: Any) -> tuple[str, str] | None:
    """The module and the name under which a library holds a class or a function, if it does.

    That need not be the object's own name: `SDPBackend` calls itself `_SDPBackend`.
    """
    name = getattr(value, "__module__", None)
    if is_importable(value):
        return str(name), value.__qualname__
    if name not in sys.modules or is_user_module(name):
        return None
    members = vars(sys.modules[name])
    aliases = (value.__name__, value.__name__.lstrip("_"))
    return next(((name, alias) for alias in aliases if members.get(alias) is value), None)


def package_of(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def version_of(package: str) -> str | None:
    """Of a library that this process has imported."""
    version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if isinstance(version, str):
        return str(version)
    return _distribution_version(package) if package in sys.modules else None


@functools.cache
def _distribution_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _is_user_module(name: str, module: object) -> bool:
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
