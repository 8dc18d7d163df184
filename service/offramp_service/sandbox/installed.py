"""Which files count as installed software, and so may be read by a job.

Whatever is on `sys.path` counts, since that is where operators put their factories. Such a folder
may also hold the server's own files (think of `PYTHONPATH=.`). Then only its modules count.
"""

from __future__ import annotations

import mimetypes
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, all_suffixes
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

_SYSTEM = """
    /bin /sbin /lib /lib64 /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/local/lib
    /etc/ld.so.cache /etc/localtime /usr/share/zoneinfo /dev/zero /dev/random /dev/urandom
    /proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu /sys/devices/system/node
    /sys/kernel/mm/transparent_hugepage
"""
_PACKAGE_DEPTH = 3
"""How far to look for modules in folders that have no `__init__.py`."""


class Installed:
    def __init__(self, private: Iterable[Path], working_folder: Path) -> None:
        self._private = {_real(path) for path in private}
        self._guarded = {*self._private, _real(working_folder)}
        self._not_whole = {above for path in self._guarded for above in (path, *path.parents)}

    def paths(self) -> Iterator[Path]:
        """Yields what may be read, and keeps imports working where a folder cannot be listed."""
        for path in _libraries():
            yield from self._all_but_guarded(path)
        for path in _import_roots():
            if _real(path) in self._not_whole:
                yield from self._modules(path, _PACKAGE_DEPTH)
            else:
                yield path
                yield from (link for link in _links(path) if _real(link) not in self._not_whole)

    def _all_but_guarded(self, path: Path) -> Iterator[Path]:
        if _real(path) not in self._not_whole:
            yield path
        elif _real(path) not in self._guarded:
            for child in _children(_real(path)):
                if not child.is_symlink():
                    yield from self._all_but_guarded(child)

    def _modules(self, folder: Path, depth: int) -> Iterator[Path]:
        sys.path_importer_cache[str(folder)] = _BlindFinder(folder)
        for child in _children(folder):
            whole = _real(child) not in self._not_whole
            if child.name.endswith((*all_suffixes(), ".dist-info", ".egg-info")):
                if whole:
                    yield child
            elif child.name.isidentifier() and _real(child) not in self._private:
                if whole and _is_file(child / "__init__.py"):
                    yield child
                elif depth > 1:
                    yield from self._modules(child, depth - 1)


class _BlindFinder:
    """Finds modules by name alone: the right to list a folder would extend to all beneath it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        base = self._folder / fullname.rpartition(".")[2]
        for path in (base / "__init__.py", *(Path(f"{base}{end}") for end in all_suffixes())):
            if _is_file(path):
                return spec_from_file_location(fullname, path)
        if not base.is_dir():
            return None
        namespace = ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [str(base)]
        return namespace


def _libraries() -> Iterator[Path]:
    yield from map(Path, _SYSTEM.split())
    # Python's `mimetypes` raises if one of its tables exists and cannot be read.
    yield from map(Path, mimetypes.knownfiles)
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)))
    for prefix in {sys.prefix, sys.base_prefix}:
        yield from (Path(prefix, name) for name in ("bin", "lib", "lib64", "pyvenv.cfg"))


def _import_roots() -> Iterator[Path]:
    yield from map(Path, sys.path)
    # setuptools serves some editable installs through a finder, with nothing on `sys.path`.
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):
            for place in getattr(module, "MAPPING", {}).values():
                yield from (Path(place), Path(f"{place}.py"))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _children(folder: Path) -> list[Path]:
    with suppress(OSError):
        return list(folder.iterdir())
    return []


def _links(folder: Path) -> list[Path]:
    """Packages that were installed by a link to somewhere else."""
    with suppress(OSError), os.scandir(folder) as entries:
        links = [Path(entry) for entry in entries if entry.is_symlink()]
        return [link for link in links if link.suffix == ".py" or _is_file(link / "__init__.py")]
    return []


def _is_file(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file()
    return False
