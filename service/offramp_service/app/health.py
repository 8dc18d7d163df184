"""Whether this process can do its work."""

from __future__ import annotations

import time

from offramp_service.backend import Backend
from offramp_service.base.errors import Outage, Outdated
from offramp_service.base.logs import log

CHECK_SECONDS = 2
_SILENCE_SECONDS = 15
"""A check that hangs is a bad sign too."""


class Health:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._passed: float | None = time.monotonic()
        self.stopping = False
        self.is_outdated = False

    def check(self) -> None:
        try:
            self._backend.database.check()
            self._backend.storage.check()
        except Outage as outage:
            if self._passed is not None:
                log.error("unhealthy", reason=str(outage))
            self._passed = None
            self.is_outdated |= isinstance(outage, Outdated)
        else:
            if self._passed is None:
                log.info("healthy again")
            self._passed = time.monotonic()

    def is_good(self) -> bool:
        passed = self._passed
        if self.stopping or passed is None:
            return False
        return time.monotonic() - passed < _SILENCE_SECONDS
