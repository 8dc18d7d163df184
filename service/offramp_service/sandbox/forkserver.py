"""The process that imports the libraries once, and forks a supervisor for each job."""

from __future__ import annotations

import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from offramp_service.sandbox import child, supervisor


def main(entry_module: str, control: socket.socket) -> None:
    # A service manager sends these to every process. The worker drains, and its jobs must go on.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.disable()  # Imports make little garbage, and looking for it takes a fifth of their time.
    with _warming_up(control):
        entry = importlib.import_module(entry_module)
        entry.warm_up()
    # Otherwise a job's first collection would touch, and so copy, every inherited page.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)  # An export makes millions of objects, and keeps most.
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def stand_by(taken: int) -> None:
        descriptors = socket.recv_fds(control, 1, 1)[1]
        control.close()
        os.close(taken)
        if descriptors:
            supervisor.supervise(socket.socket(fileno=descriptors[0]), entry)

    # Each supervisor is forked before it is needed, which takes one fork off a job's start.
    while not _has_hung_up(control):
        reader, writer = os.pipe()
        child.fork(partial(stand_by, writer))
        os.close(writer)
        os.read(reader, 1)
        os.close(reader)


def _has_hung_up(control: socket.socket) -> bool:
    events = select.poll()
    events.register(control, select.POLLHUP)
    return bool(events.poll(0))


@contextmanager
def _warming_up(control: socket.socket) -> Iterator[None]:
    """Removes the home folder afterwards, and exits at once if the worker goes meanwhile."""
    home = os.environ["HOME"]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.05):
            if _has_hung_up(control):
                shutil.rmtree(home, ignore_errors=True)
                os._exit(0)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        os.chdir("/")
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    os._exit(0)
