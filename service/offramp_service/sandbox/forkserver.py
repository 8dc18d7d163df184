"""The process that imports the libraries once, and forks a keeper for each socket it is sent."""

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

from offramp_service.sandbox import job, keeper


def main(entry_module: str, control: socket.socket) -> None:
    # A service manager sends these to every process. The worker drains, and its jobs must go on.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with _warming_up(control):
        entry = importlib.import_module(entry_module)
        entry.warm_up()
    # Otherwise a job's first collection would touch, and so copy, every inherited page.
    gc.collect()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    def keep(channel: socket.socket) -> None:
        control.close()
        keeper.keep(channel, entry.run)

    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            job.fork(partial(keep, channel))


@contextmanager
def _warming_up(control: socket.socket) -> Iterator[None]:
    """Removes the home folder afterwards, and exits at once if the worker goes meanwhile."""
    home = os.environ["HOME"]
    done = threading.Event()

    def watch() -> None:
        hang_up = select.poll()
        hang_up.register(control, select.POLLHUP)
        while not done.wait(0.05):
            if hang_up.poll(0):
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
