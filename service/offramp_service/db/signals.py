"""Wakes whoever waits for a change. A signal can be lost, so waiters also look now and then."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psycopg

CHANNEL = "offramp"

QUEUED = "@queued"
"""A job entered the queue."""
HAPPENED = "@happened"
"""An event was recorded."""
UNTIDY = "@untidy"
"""There is work for this process's janitor."""
# Any other topic is the id of a job that became final or lost its worker.


class Signals:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)

    @contextmanager
    def listening(self, topic: str, callback: Callable[[], object]) -> Iterator[None]:
        """`callback` is called from any thread, and must not block."""
        with self._lock:
            self._listeners[topic].append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._listeners[topic].remove(callback)
                if not self._listeners[topic]:
                    del self._listeners[topic]

    def send(self, topic: str) -> None:
        with self._lock:
            for callback in self._listeners.get(topic, ()):
                callback()

    def send_all(self) -> None:
        with self._lock:
            topics = list(self._listeners)
        for topic in topics:
            self.send(topic)

    def relay(self, url: str, stop: threading.Event) -> None:
        """Pass on the signals of other processes from PostgreSQL, until `stop` is set."""
        while not stop.is_set():
            try:
                with psycopg.connect(url, autocommit=True, connect_timeout=5) as connection:
                    connection.execute(f"LISTEN {CHANNEL}")
                    self.send_all()  # For those that were sent while nobody listened.
                    while not stop.is_set():
                        for notice in connection.notifies(timeout=10):
                            self.send(notice.payload)
                        connection.execute("SELECT 1")  # Or a dead connection would only be quiet.
            except psycopg.Error:
                stop.wait(1)
