"""Background work that outlasts outages."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from offramp_service.base.errors import Outage
from offramp_service.base.logs import log

T = TypeVar("T")

_FIRST_PAUSE = 0.1


def patiently(action: Callable[[], T], seconds: float, stop: threading.Event | None = None) -> T:
    """Repeat `action` through an outage, until the time is up or `stop` is set."""
    deadline = time.monotonic() + seconds
    stop = stop or threading.Event()
    pause = _FIRST_PAUSE
    while True:
        try:
            return action()
        except Outage as outage:
            if time.monotonic() >= deadline:
                raise
            if stop.wait(pause):
                raise
            # Only now: a write also fails when its job has just been cancelled and collected.
            if pause == _FIRST_PAUSE:
                log.warning("waiting for an outage to end", reason=str(outage))
            pause = min(pause * 2, 2)


class Periodic:
    """Calls a function in a thread, at an interval and whenever it is woken.

    After each call it rests for `rest` seconds, however often it is woken, so that work gathers.
    """

    def __init__(
        self, name: str, interval: float, action: Callable[[], object], *, rest: float = 0
    ) -> None:
        self._rest = rest
        self._name = name
        self._interval = interval
        self._action = action
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, wait: float = 2) -> None:
        self._stopped = True
        self.wake()
        self._thread.join(wait)

    def _run(self) -> None:
        failing = False
        while not self._stopped:
            try:
                self._action()
                failing = False
            except Outage as outage:
                if not failing:
                    log.warning("paused by an outage", task=self._name, reason=str(outage))
                failing = True
            except Exception:
                log.exception("background task failed", task=self._name)
            time.sleep(self._rest)
            self._woken.wait(self._interval - self._rest)
            self._woken.clear()
