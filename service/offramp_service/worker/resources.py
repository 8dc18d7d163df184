"""Where a worker's jobs run: its pool, sandboxes and environments."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from offramp_service.backend import Backend
from offramp_service.base.settings import Settings
from offramp_service.sandbox import Limits, Sandbox
from offramp_service.worker.packages.environments import Environments
from offramp_service.worker.packages.own import own_pool


class Resources:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        limits, private = _limits(settings), _private_paths(settings, backend)
        self.pool = own_pool(settings)
        self.sandbox = Sandbox(limits, private=private)
        self._bare = Sandbox(limits, private=private, entry_module="offramp_service.entry.bare")
        self.environments = Environments(settings, self.pool, backend.scratch, self._bare)

    def warm_up(self) -> None:
        """Begin to, in the background."""
        self.sandbox.start()
        if self.pool.allowed_packages:
            self._bare.start()

    def close(self) -> None:
        self.sandbox.close()
        self._bare.close()
        self.environments.close()


def _limits(settings: Settings) -> Limits:
    whole, slots = Limits(), settings.workers
    given: dict[str, Any] = {
        "seconds": settings.job_seconds,
        "memory_bytes": int(settings.job_memory_bytes or whole.memory_bytes // slots),
        "output_bytes": settings.job_output_bytes and int(settings.job_output_bytes),
        "processes": settings.job_processes,
        "threads": settings.job_threads or max(1, whole.threads // slots),
    }
    return Limits(**{name: value for name, value in given.items() if value is not None})


def _private_paths(settings: Settings, backend: Backend) -> list[Path]:
    values = [backend.storage.folder, *dict(settings).values()]
    return [value for value in values if isinstance(value, Path)]
