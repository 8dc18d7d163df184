"""Starts the uploader, listens to it, and replaces it if it dies."""

from __future__ import annotations

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from offramp.upload import messages
from offramp.upload.buffers import memory_file

log = logging.getLogger("offramp")

_START_SECONDS = 10.0
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # Or importing NumPy starts one for each core.
_STOP_SECONDS = 5.0
_MAX_PAUSE_SECONDS = 30.0


class UploaderProcess:
    def __init__(
        self,
        setup: messages.Setup,
        arena: int,
        hear: Callable[[messages.Message], None],
        resume: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._arena = arena
        self._hear = hear
        self._resume = resume
        self._started = threading.Event()
        self._closing = threading.Event()
        self._lock = threading.Lock()
        # Not the trainer's stderr: whoever reads that would wait for an uploader that lingers.
        self._errors = memory_file("offramp-errors")
        self._spawn()
        self._listener = threading.Thread(target=self._listen, name="offramp", daemon=True)
        self._listener.start()

    def send(self, message: messages.Message) -> None:
        self._link.send(message)

    def await_start(self) -> None:
        """Waits once, so that by the time a trainer exits, other processes can see its jobs."""
        self._started.wait(_START_SECONDS)
        self._started.set()

    def close(self, *, linger: bool) -> None:
        with self._lock:
            self._closing.set()
        if not linger:
            self.send(messages.Stop())
            self._listener.join(_STOP_SECONDS)
            self._process.kill()
            self._process.wait()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join(_STOP_SECONDS if not linger else 0.1)
        self._link.close()
        os.close(self._errors)

    def disown(self) -> None:
        self._link.close()

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), self._arena
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "offramp.upload.uploader", *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(_import_path())},
                start_new_session=True,  # torchrun kills the trainer's whole process group.
            )
        link = messages.Link(ours)
        link.send(self._setup)
        self._socket, self._link = ours, link

    def _listen(self) -> None:
        pause = 0.0
        while True:
            for message in self._link.receive():
                if isinstance(message, messages.Ready):
                    self._started.set()
                elif isinstance(message, messages.Spooled | messages.Settled):
                    pause = 0.0
                self._hear(message)
            self._started.set()
            status = self._process.wait()
            if self._closing.is_set():
                return
            if not pause:
                log.warning(
                    "Offramp: the uploader ended with status %s, and is being replaced. %s",
                    status,
                    self._final_output(),
                )
            self._closing.wait(pause)
            pause = min(2 * pause + 0.25, _MAX_PAUSE_SECONDS)
            with self._lock:
                if self._closing.is_set():
                    return
                self._link.close()
                with suppress(OSError):  # Out of processes, say. The closed link leads back here.
                    self._spawn()
            self._resume()

    def _final_output(self) -> str:
        size = os.fstat(self._errors).st_size
        return os.pread(self._errors, 2000, max(0, size - 2000)).decode(errors="replace").strip()


def _import_path() -> list[str]:
    """The trainer's, with the script's own folder last, lest a file there shadow a library."""
    return [str(entry) for entry in (*sys.path[1:], *sys.path[:1])]
