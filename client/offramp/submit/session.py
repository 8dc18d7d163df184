"""An exporter's buffers and uploader, which exist in one process from first use to `close()`."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
import sys
import threading

import msgspec

from offramp.errors import UsageError
from offramp.snapshot.take import Plan
from offramp.submit import pinning
from offramp.upload import messages
from offramp.upload.buffers import Buffer
from offramp.upload.spool.record import in_memory
from offramp.upload.submission import Submission
from offramp.upload.trainer.handoff import Handoff

log = logging.getLogger("offramp")

CLOSE_PATIENCE_SECONDS = 30.0
_EXIT_PATIENCE_SECONDS = 5.0

_open: set[Session] = set()


class Session:
    def __init__(self, setup: messages.Setup, buffer_bytes: int) -> None:
        if sys.platform != "linux":
            raise UsageError(f"An Exporter needs Linux, and this is {sys.platform}.")
        self._setup = setup
        self.handoff = Handoff(setup, buffer_bytes)
        _open.add(self)
        # Unlike atexit, this also runs when a process that multiprocessing forked returns.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    @property
    def is_open(self) -> bool:
        return self in _open

    def send(self, submission: Submission, plan: Plan) -> None:
        def write(buffer: Buffer) -> None:
            if plan.uses_cuda:
                pinning.pin(buffer)
            plan.write(buffer.begin(plan.size))

        self.handoff.offer(msgspec.structs.replace(submission, files=plan.extents), write)

    def close(self, patience: float) -> None:
        if unsent := self._end(patience, linger=False):
            log.warning(
                "Offramp: %d snapshot(s) did not reach the server, and stay in the spool. To send "
                "them: %s",
                unsent,
                self._flush_command(),
            )

    def close_in_background(self) -> None:
        """For an exporter that was dropped unclosed, whose uploader and buffers would pile up."""
        if self.is_open:
            threading.Thread(target=self.close, args=(CLOSE_PATIENCE_SECONDS,), daemon=True).start()

    def _exit(self) -> None:
        if unsent := self._end(_EXIT_PATIENCE_SECONDS, linger=True):
            log.warning(
                "Offramp: %d snapshot(s) have yet to reach the server. The uploader keeps trying "
                "for %g s after this process ends. After that: %s",
                unsent,
                self._setup.linger_seconds,
                self._flush_command(),
            )

    def _end(self, patience: float, *, linger: bool) -> int:
        if not self.is_open:
            return 0
        unsent = self.handoff.drain(patience)
        try:
            _open.remove(self)
        except KeyError:  # Another thread was quicker.
            return 0
        self._at_exit.cancel()
        self.handoff.close(linger=linger and unsent > 0)
        return unsent

    def _flush_command(self) -> str:
        return f"offramp flush --address {self._setup.address} --spool-dir {self._setup.spool_dir}"


def _after_fork() -> None:
    while _open:
        _open.pop().handoff.disown()
    in_memory.clear()


os.register_at_fork(after_in_child=_after_fork)
