"""A real nginx on loopback."""

import socket
from contextlib import suppress

from tests.support.processes import Daemon, free_port, program

# Its `user` counts only for root, whose default is a group that some systems lack.
CONFIG = """
user root root; daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .;
    scgi_temp_path .;
    {upstreams}
    server {{ listen 127.0.0.1:{port} {tls}; http2 on; location / {{ {rules} }} }}
}}
"""


class Nginx(Daemon):
    def __init__(self, folder):
        super().__init__(folder)
        self.port, self.rules = free_port(), "return 404;"
        self.upstreams = self.tls = ""
        self.address = f"127.0.0.1:{self.port}"

    def spawn(self):
        (self.folder / "nginx.conf").write_text(CONFIG.format(**vars(self)))
        return self.popen([program("nginx"), "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"])

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
