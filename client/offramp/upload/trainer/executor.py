"""Keeps a trainer's Ctrl-C away from the state that it shares with other threads."""

from __future__ import annotations

import _thread
import queue
from collections.abc import Callable
from typing import Any, TypeVar

from offramp.errors import UsageError

T = TypeVar("T")


class SerialExecutor:
    """A thread that runs functions in order, each to its end, whatever happens to the caller.

    Python raises KeyboardInterrupt, and what any other signal handler raises, between any two steps
    of the main thread. That includes the steps inside `Condition`, `Event` and `Future`, whose
    locks then stay taken. A `SimpleQueue` is written in C and has no such steps.
    """

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_ended = False
        _thread.start_new_thread(self._run, ())  # `Thread.start` waits on an `Event`.

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return the function's result, or raise its error. Only the wait can be interrupted."""
        reply: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def run() -> None:
            try:
                reply.put((function(*arguments), None))
            except BaseException as error:
                reply.put((None, error))

        self._work.put(run)
        while True:
            try:
                result, error = reply.get(timeout=1)
            except queue.Empty:
                if not (self._has_ended and reply.empty()):
                    continue
                raise UsageError("The exporter was closed in the middle of this call.") from None
            if error is not None:
                raise error
            return result  # type: ignore[no-any-return]

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have a function run that cannot fail, and do not wait for it."""
        self._work.put(lambda: function(*arguments))

    def stop(self) -> None:
        """End the thread, once it has run all that was asked of it."""
        self._work.put(None)

    def _run(self) -> None:
        try:
            for work in iter(self._work.get, None):
                work()
        finally:
            self._has_ended = True
