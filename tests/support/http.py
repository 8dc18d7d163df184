"""Small HTTP servers on loopback."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serving(handler):
    """Yields the server's URL."""
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def tunnel(port):
    """A proxy that joins every CONNECT to this port of loopback, or refuses it if that is None.

    Yields its URL, and the list of the requests that it has seen.
    """
    seen = []

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            seen.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_response(200 if port else 403)
            self.end_headers()
            with suppress(OSError, TypeError), socket.create_connection(("127.0.0.1", port)) as far:
                other = {far: self.connection, self.connection: far}
                while True:
                    for ready in select.select(list(other), [], [])[0]:
                        if not (data := ready.recv(2**16)):
                            return
                        other[ready].sendall(data)

    with serving(Proxy) as url:
        yield url, seen
