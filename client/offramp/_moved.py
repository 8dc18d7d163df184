"""Keeps the module paths of earlier releases importable.

A pickle names each class by its module, and users' checkpoints hold pickled exporters, clients,
jobs and statuses.
"""

from __future__ import annotations

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "offramp.check": "offramp.submit.check",
    "offramp.connection": "offramp.remote.connection",
    "offramp.restoring": "offramp.checkpoints.restoring",
    "offramp.snapshot.description": "offramp.snapshot.format.description",
    "offramp.status": "offramp.remote.status",
    "offramp.upload.ticket": "offramp.upload.submission",
}


class _Forwarder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


def install() -> None:
    sys.meta_path.append(_Forwarder())
