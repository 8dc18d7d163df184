"""A load balancer on loopback that can cut a connection in the middle of an upload."""

import itertools
import socket
import threading
from contextlib import suppress

_CUT_AFTER_BYTES = 300_000


class Balancer:
    def __init__(self, ports):
        self._ports = ports
        self._turns = itertools.count()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._cut = None
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_an_upload(self, timeout):
        """Returns whether an upload came by in time."""
        self._cut = done = threading.Event()
        try:
            return done.wait(timeout)
        finally:
            self._cut = None

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        turn = next(self._turns) % len(self._ports)
        with client:
            for port in self._ports[turn:] + self._ports[:turn]:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                    back = threading.Thread(target=self._copy, args=[server, client, False])
                    back.daemon = True
                    back.start()
                    self._copy(client, server, True)
                    back.join()
                    return

    def _copy(self, source, target, upstream):
        passed = 0
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**16):
                cut = self._cut if upstream else None
                passed = passed + len(data) if cut else 0
                if passed > _CUT_AFTER_BYTES:
                    cut.set()
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
