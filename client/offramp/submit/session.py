"""An exporter's buffers and uploader, which exist in one process from first use to `close()`."""

from __future__ import annotations

import logging
import multiprocessing.util
import os
import shlex
import sys
import threading
from pathlib import Path

from offramp.config import node
from offramp.errors import UsageError
from offramp.submit.buffer_writer import BufferWriter
from offramp.upload import messages
from offramp.upload.spool.record import in_memory
from offramp.upload.trainer.handoff import Handoff, Patience

log = logging.getLogger("offramp")

CLOSE_PATIENCE_SECONDS = 30.0
# The end of the process may be the end of its container, and so of what is only in memory.
_AT_EXIT = Patience(in_spool=5.0, in_memory=CLOSE_PATIENCE_SECONDS)
_AT_LAST_EXIT = Patience(CLOSE_PATIENCE_SECONDS, CLOSE_PATIENCE_SECONDS)
_AFTER_INTERRUPT = _AT_EXIT._replace(through_outage=False)

_open: set[Session] = set()
_looked_at: set[str] = set()


class Session:
    def __init__(self, setup: messages.Setup, buffer_bytes: int) -> None:
        if sys.platform != "linux":
            raise UsageError(f"An Exporter needs Linux, and this is {sys.platform}.")
        self._setup = setup
        if setup.spool_dir not in _looked_at:
            _looked_at.add(setup.spool_dir)
            if warning := node.spool_warning(Path(setup.spool_dir)):
                log.warning("Offramp: %s", warning)
        self.handoff = Handoff(setup, buffer_bytes)
        self.writer = BufferWriter(self.handoff)
        # Unlike atexit, this also runs when a process that multiprocessing forked returns.
        self._at_exit = multiprocessing.util.Finalize(None, self._exit, exitpriority=0)
        _open.add(self)

    @property
    def is_open(self) -> bool:
        return self in _open

    def close(self, patience: float) -> None:
        # Inside `__exit__`, `except` or `finally`, this is the error that is on its way out.
        if patience == CLOSE_PATIENCE_SECONDS and _is_interrupt(sys.exception()):
            self._end(_AFTER_INTERRUPT, linger=True)
        else:
            self._end(Patience(patience, patience), linger=False)

    def close_in_background(self) -> None:
        """For an exporter that was dropped unclosed, whose uploader and buffers would pile up."""
        if self.is_open:
            threading.Thread(target=self.close, args=(CLOSE_PATIENCE_SECONDS,), daemon=True).start()

    def _exit(self) -> None:
        was_interrupted = _is_interrupt(getattr(sys, "last_value", None))
        usual = _AT_LAST_EXIT if node.enclosure() else _AT_EXIT
        self._end(_AFTER_INTERRUPT if was_interrupted else usual, linger=True)

    def _end(self, patience: Patience, *, linger: bool) -> None:
        if not self.is_open:
            return
        try:
            self.handoff.drain(patience)
        except BaseException:  # A Ctrl-C. The exit that follows must not wait all over again.
            self._leave(linger=True)
            raise
        self._leave(linger=linger)

    def _leave(self, *, linger: bool) -> None:
        try:
            _open.remove(self)
        except KeyError:  # Another thread was quicker.
            return
        self._at_exit.cancel()
        unsent, setup = self.handoff.close(linger=linger), self._setup
        goes_on = (
            f"The uploader keeps trying, until nothing has moved for {setup.linger_seconds:g} s"
        )
        if enclosure := node.enclosure():
            goes_on = f"The uploader keeps trying, but cannot outlive this {enclosure}"
        if unsent.in_spool:
            log.warning(
                "Offramp: %d snapshot(s) did not reach the server, and stay in the spool. %s: "
                "offramp flush --address %s --spool-dir %s",
                len(unsent.in_spool),
                f"{goes_on}. After that" if linger else "To send them",
                shlex.quote(setup.address),
                shlex.quote(setup.spool_dir),
            )
        if unsent.in_spool and enclosure:
            log.warning(
                "Offramp: they are LOST if that folder does not outlive this %s.", enclosure
            )
        if unsent.in_memory:
            log.error(
                "Offramp: %d snapshot(s) are only in memory, since neither the disk nor the server "
                "has taken them. The newest is %s. %s. They are LOST if it gives up or is killed, "
                "as it is at the end of a container or a scheduler's job.",
                len(unsent.in_memory),
                unsent.in_memory[-1].label,
                goes_on,
            )


def _is_interrupt(error: BaseException | None) -> bool:
    """Whether this is a Ctrl-C, or the `sys.exit` with which a framework answered one."""
    if isinstance(error, SystemExit):
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)


def _after_fork() -> None:
    while _open:
        _open.pop().handoff.disown()
    in_memory.clear()


os.register_at_fork(after_in_child=_after_fork)
