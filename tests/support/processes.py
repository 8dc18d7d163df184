"""Programs, ports, and processes that a test starts and ends."""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

_PACKAGES = {"minio": "minio-server", "postgres": "postgresql", "initdb": "postgresql"}
_PACKAGES |= {"mpiexec": "mpich", "helm": "kubernetes-helm", "kube-apiserver": "kubernetes-server"}
_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
_port_claims = []


def program(name):
    """The path of a program. Without it the test is skipped, or fails under CI."""
    if path := shutil.which(name) or shutil.which(name, path=_TOOLS):
        return path
    message = (
        f"{name} is not on PATH. `make test` fetches it if micromamba is installed; or run "
        f"`conda install -c conda-forge {_PACKAGES.get(name, name)}`."
    )
    if name == "chromium":
        message = "chromium is not on PATH. Install your distribution's."
    return pytest.fail(message) if os.getenv("CI") else pytest.skip(message)


def free_port():
    """A port that stays free while its server restarts.

    It lies below the range from which the kernel serves outgoing connections, and this process
    holds a claim to it that other test processes respect.
    """
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _port_claims.append(claim)
            return port


def eventually(condition, timeout=90, interval=0.05):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


class Daemon:
    """A process that can be stopped, killed, frozen and started again. Its output is `log`."""

    stop_signal = signal.SIGTERM

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.process = None
        self._log_path = self.folder / "log"
        self._log_start = 0

    def spawn(self):
        raise NotImplementedError

    def is_ready(self):
        raise NotImplementedError

    def start(self, wait=True):
        assert not self.running
        self.process = self.spawn()
        if wait:
            try:
                self.wait_until_ready()
            except BaseException:
                self.kill()
                raise
        return self

    def wait_until_ready(self):
        eventually(lambda: self.is_ready() or not self.running, timeout=120)
        assert self.running, f"it exited with {self.process.returncode}:\n{self.log}"

    def stop(self, timeout=90):
        """Ask it to stop, and return its exit code."""
        self.thaw()
        self.send_signal(self.stop_signal)
        try:
            return self.process and self.process.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        if self.running:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.stop()
        return self.start()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.send_signal(signal.SIGCONT)

    def send_signal(self, number):
        if self.running:
            self.process.send_signal(number)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """Of all its starts."""
        return self._log_path.read_text(errors="replace")

    @property
    def latest_log(self):
        return self._log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def popen(self, command, **options):
        with self._log_path.open("ab") as log:
            self._log_start = log.tell()
            return subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
            )

    def __enter__(self):
        return self if self.running else self.start()

    def __exit__(self, *_):
        self.stop()
