"""Makes the user's source text available: to tracebacks, and to imports that have yet to run."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

Unimported = Mapping[str, tuple[str | None, bool]]


def install(texts: Mapping[str, str], unimported: Unimported) -> None:
    for file, text in texts.items():
        # With no modification time, linecache never checks the entry against this machine's disk.
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    for name in unimported:
        sys.modules.pop(name, None)  # The worker may have a package of the same name.
    sys.meta_path.insert(0, _Importer(texts, unimported))


class _Importer(MetaPathFinder, Loader):
    def __init__(self, texts: Mapping[str, str], unimported: Unimported) -> None:
        self._texts = texts
        self._unimported = unimported

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self._unimported:
            return None
        file, is_package = self._unimported[fullname]
        spec = ModuleSpec(fullname, self, origin=file, is_package=is_package)
        spec.has_location = file is not None
        return spec

    def exec_module(self, module: ModuleType) -> None:
        file, _ = self._unimported[module.__name__]
        if file is not None:
            exec(compile(self._texts[file], file, "exec", dont_inherit=True), vars(module))
