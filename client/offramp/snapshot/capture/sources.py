"""The text of the user's files, read once.

Text gives tracebacks their lines and `torch.jit.script` its input. It is what runs only for a
module that the trainer has not imported yet.
"""

from __future__ import annotations

import linecache
import sys
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from offramp.snapshot.capture.bytecode import blocks
from offramp.snapshot.origin import is_user_file


class Sources:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._compiled: dict[str, frozenset[CodeType]] = {}
        self._specs: dict[str, ModuleSpec | None] = {}
        self._siblings: dict[str, list[str]] = {}

    def text(self, file: str) -> str:
        if file not in self._texts:
            linecache.checkcache(file)
            self._texts[file] = "".join(linecache.getlines(file))  # It knows notebook cells too.
        return self._texts[file]

    def is_stale(self, function: FunctionType) -> bool:
        """Whether the function's file was edited after the trainer had imported it."""
        code, namespace = function.__code__, function.__globals__
        plainly_loaded = type(namespace.get("__loader__")) is SourceFileLoader
        if not plainly_loaded or code.co_filename != namespace.get("__file__"):
            return False
        if code.co_filename not in self._compiled:
            module = self.compile(code.co_filename)
            self._compiled[code.co_filename] = frozenset(blocks(module) if module else ())
        return code not in self._compiled[code.co_filename]

    def compile(self, file: str) -> CodeType | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return compile(self.text(file), file, "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return None

    def find(self, name: str) -> ModuleSpec | None:
        """Where a module of the user's would be imported from. Nothing is imported."""
        if name not in self._specs:
            self._specs[name] = self._search(name)
        return self._specs[name]

    def submodules(self, package: str, folders: Iterable[str]) -> list[str]:
        if package not in self._siblings:
            files = (file for folder in folders for file in sorted(Path(folder).glob("*.py")))
            self._siblings[package] = [f"{package}.{f.stem}" for f in files if f.stem != "__init__"]
        return self._siblings[package]

    def _search(self, name: str) -> ModuleSpec | None:
        parent = name.rpartition(".")[0]
        folders = None
        if parent in sys.modules:
            folders = getattr(sys.modules[parent], "__path__", None)
        elif parent and (outer := self.find(parent)):
            folders = outer.submodule_search_locations
        if parent and not folders:
            return None
        for finder in sys.meta_path:
            try:
                spec = finder.find_spec(name, folders)
            except KeyError:  # A folder without `__init__.py`, inside a package not yet imported.
                spec = ModuleSpec(name, None, is_package=True)
                last = name.rpartition(".")[2]
                spec.submodule_search_locations = [f"{folder}/{last}" for folder in folders or ()]
            if spec is not None:
                places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
                is_source = spec.origin is None or spec.origin.endswith(".py")
                return spec if is_source and any(map(is_user_file, places)) else None
        return None
