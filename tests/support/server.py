"""`offramp serve` and `offramp worker` as real processes."""

import json
import os
import secrets
import sys

from tests.support.processes import Daemon, free_port


class _Service(Daemon):
    command = ""
    ready_event = ""

    def __init__(self, folder, *flags, env=None):
        """`flags` and `env` may be changed between starts. None in `env` unsets a variable."""
        super().__init__(folder)
        self.data_dir = self.folder / "data"
        self.flags = [str(flag) for flag in flags]
        self.env = {
            "OFFRAMP_DATA_DIR": self.data_dir,
            "OFFRAMP_LOG_FORMAT": "json",
            "OFFRAMP_DRAIN_SECONDS": 0,
            "OFFRAMP_WARM_START": False,  # It costs seconds, which jobs of weights alone can save.
            **(env or {}),
        }

    def spawn(self):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OFFRAMP_", "AWS_"))}
        env = {k: str(v) for k, v in (inherited | self.env).items() if v is not None}
        command = [sys.executable, "-m", "offramp", self.command, *self.flags]
        return self.popen(command, env=env, cwd=self.folder)

    def is_ready(self):
        return f'"event": "{self.ready_event}"' in self.latest_log

    def events(self, name):
        """The entries of the log with this event, each as a dict."""
        lines = (line for line in self.log.splitlines() if f'"event": "{name}"' in line)
        return [json.loads(line) for line in lines]


class Server(_Service):
    """Keeps its address, its token and its data when it is started again."""

    command = "serve"
    ready_event = "listening"

    def __init__(self, folder, *flags, env=None, token=None):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.token = token or secrets.token_hex(16)
        own = {"OFFRAMP_LISTEN": self.address, "OFFRAMP_TOKEN": self.token}
        super().__init__(folder, *flags, env=own | (env or {}))

    @property
    def client_env(self):
        return {"OFFRAMP_ADDRESS": self.address, "OFFRAMP_TOKEN": self.token}


class Worker(_Service):
    command = "worker"
    ready_event = "worker ready"

    @property
    def id(self):
        return self.events("worker ready")[-1]["worker"]
