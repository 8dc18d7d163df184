"""A real PostgreSQL server on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.processes import Daemon, free_port, program


class Postgres(Daemon):
    """Use it in a `with` block, which removes its folder at the end."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    def __init__(self):
        self._program, initdb = program("postgres"), program("initdb")
        # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
        super().__init__(tempfile.mkdtemp(prefix="offramp-postgres-"))
        self._options = {"cwd": self.folder, "env": {"PATH": os.environ["PATH"], "LC_ALL": "C"}}
        if os.getuid() == 0:
            user = pwd.getpwnam("nobody")
            os.chown(self.folder, user.pw_uid, user.pw_gid)
            self._options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        self.port = free_port()
        self._password = secrets.token_hex(16)
        password_file = Path(self.folder, "password")
        password_file.write_text(self._password)
        password_file.chmod(0o644)
        flags = ["--no-sync", "--auth=password", "--username=offramp", "--encoding=UTF8"]
        command = [initdb, *flags, f"--pwfile={password_file}", "data"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._options)

    def spawn(self):
        flags = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-N", "300", "-F"]
        return self.popen([self._program, *flags], **self._options)

    def is_ready(self):
        try:
            psycopg.connect(self.url("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def kill(self):
        """As abrupt as a crash, but it takes its child processes along."""
        if self.running:
            self.thaw()
            self.send_signal(signal.SIGQUIT)
            self.process.wait()

    def back_up(self):
        """Copy its files, while it is not running."""
        assert not self.running
        subprocess.run(["cp", "-a", "data", "backup"], cwd=self.folder, check=True)

    def restore(self):
        assert not self.running
        shutil.rmtree(self.folder / "data")
        (self.folder / "backup").rename(self.folder / "data")

    def url(self, name):
        return f"postgresql://offramp:{self._password}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The variable that points a server at an empty database."""
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"OFFRAMP_DATABASE_URL": self.url(name)}

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)
