"""The installed distributions that a model is made of, by the names that an index knows."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib import metadata


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def release(version: str) -> str:
    """`2.13.0+cpu` and `2.13.0+cu130` are builds of one release."""
    return version.partition("+")[0]


def is_allowed(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(canonical(name), canonical(pattern)) for pattern in patterns)


def providing(modules: Iterable[str]) -> dict[str, str]:
    """The version of each distribution that provides one of these top-level modules."""
    return dict(found for module in sorted(modules) for found in _providers(module))


@functools.cache
def _providers(module: str) -> tuple[tuple[str, str], ...]:
    with suppress(metadata.PackageNotFoundError, ValueError):
        return ((canonical(module), metadata.version(module)),)
    # As for `sklearn`. It reads every distribution's list of files, which can take a second.
    return tuple((canonical(name), metadata.version(name)) for name in _index().get(module, ()))


_index = functools.cache(metadata.packages_distributions)
