"""Export PyTorch models off the training nodes.

`Exporter` is for the training loop, `Client` for whoever wants the results, and `export` does
without a server.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from offramp import _moved
from offramp._version import __version__
from offramp.errors import (
    ArtifactNotFound,
    AuthenticationError,
    CaptureError,
    ExportFailed,
    IntegrityError,
    JobNotFound,
    OfframpError,
    RequestRejected,
    ServerTooOld,
    ServerUnavailable,
    SnapshotError,
    UsageError,
    WaitTimeout,
)

if TYPE_CHECKING:
    from offramp.checkpoints.restoring import Restored, restore
    from offramp.client import Client
    from offramp.config.promotion import Promotion
    from offramp.exporter import Exporter
    from offramp.job import Job
    from offramp.local import export
    from offramp.remote.status import (
        AliasMove,
        Artifact,
        Decision,
        Event,
        JobError,
        JobState,
        JobStatus,
        RunStatus,
        WorkerStatus,
    )
    from offramp.snapshot.format.description import Factory, Transformers
    from offramp.snapshot.options import Axis
    from offramp.submit.check import CheckReport
    from offramp.submit.evaluation import Evaluation
    from offramp.submit.parts import Part
    from offramp.submit.watching import Watch

__all__ = [
    "AliasMove",
    "Artifact",
    "ArtifactNotFound",
    "AuthenticationError",
    "Axis",
    "CaptureError",
    "CheckReport",
    "Client",
    "Decision",
    "Evaluation",
    "Event",
    "ExportFailed",
    "Exporter",
    "Factory",
    "IntegrityError",
    "Job",
    "JobError",
    "JobNotFound",
    "JobState",
    "JobStatus",
    "OfframpError",
    "Part",
    "Promotion",
    "RequestRejected",
    "Restored",
    "RunStatus",
    "ServerTooOld",
    "ServerUnavailable",
    "SnapshotError",
    "Transformers",
    "UsageError",
    "WaitTimeout",
    "Watch",
    "WorkerStatus",
    "__version__",
    "export",
    "restore",
]

# Imported on first use: the command line, the uploader and the server start without torch.
_HOMES = {
    "submit.check": ("CheckReport",),
    "submit.parts": ("Part",),
    "submit.evaluation": ("Evaluation",),
    "config.promotion": ("Promotion",),
    "client": ("Client",),
    "exporter": ("Exporter",),
    "job": ("Job",),
    "local": ("export",),
    "submit.watching": ("Watch",),
    "checkpoints.restoring": ("Restored", "restore"),
    "snapshot.format.description": ("Factory", "Transformers"),
    "snapshot.options": ("Axis",),
    "remote.status": (
        "AliasMove",
        "Artifact",
        "Decision",
        "Event",
        "JobError",
        "JobState",
        "JobStatus",
        "RunStatus",
        "WorkerStatus",
    ),
}

_moved.install()


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    if f"{__name__}.{name}" in _moved.MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
