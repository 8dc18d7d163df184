"""The worker's side of the sandbox."""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from offramp_export.manifest import Failure
from offramp_export.workspace import STAGES, Report, Workspace
from offramp_service.sandbox import (
    environment,
    kernel,
    landlock,
    messages,
    output,
    postmortem,
    seccomp,
)
from offramp_service.sandbox.kernel import SandboxError
from offramp_service.sandbox.limits import Limits
from offramp_service.sandbox.messages import Exited, Start, Started

_POLL_MS = 200
_START_SECONDS = 600
_KILL_SECONDS = 30


@dataclass(frozen=True)
class Outcome:
    report: Report
    log: str
    stopped: bool = False
    """The caller ended the job, so the report is no verdict on it."""


@dataclass(frozen=True)
class Preload:
    """Packages that a job's process loads once it is confined, before the job is known."""

    packages: Path
    cue: threading.Event
    """Set it once the workspace holds the job."""


class Sandbox:
    """Runs `entry_module.run(workspace)` in processes forked after `entry_module.warm_up()`.

    `private` names the server's own files and folders. They stay unreadable even inside a folder
    that is on `sys.path`, as do the working folder, the user's Offramp settings and other jobs.
    """

    def __init__(
        self,
        limits: Limits,
        *,
        private: Iterable[Path] = (),
        entry_module: str = "offramp_service.entry",
    ) -> None:
        self._limits = limits
        self._private = tuple(
            str(path.absolute()) for path in (*private, platformdirs.user_config_path("offramp"))
        )
        self._working_folder = str(Path.cwd())
        self._entry_module = entry_module
        self._state = threading.Condition()
        self._server: _ForkServer | None = None
        self._channels: set[socket.socket] = set()
        self._closed = False

    def start(self) -> None:
        """Begins to warm up in the background."""
        with self._state:
            if self._server is None and not self._closed:
                self._server = _ForkServer(self._entry_module)

    def close(self) -> None:
        """Kills the running jobs, and waits for their calls of `run` to notice."""
        with self._state:
            self._closed = True
            for channel in self._channels:
                _hang_up(channel)
            self._discard(self._server)
            self._state.wait_for(lambda: not self._channels, _KILL_SECONDS)

    def gaps(self) -> list[str]:
        """What this kernel cannot keep a job from, a sentence each."""
        if not kernel.LINUX:
            return ["Jobs are not confined, and their memory is not limited: that needs Linux."]
        gaps = []
        if landlock.version() == 0:
            gaps.append(
                "Jobs can read and write every file of the server's user, credentials included: "
                "Landlock is not available. It needs Linux 5.13, with `landlock` in `lsm=`."
            )
        elif landlock.version() < 3:
            gaps.append(
                "Jobs can empty those installed files that the server's user may write: Landlock "
                "controls truncation from Linux 6.2 on."
            )
        if not seccomp.available():
            gaps.append(
                "Jobs can use the network and disturb other processes of the server's user: the "
                "seccomp filter needs Linux 4.14 on x86-64 or AArch64."
            )
        return gaps

    def run(
        self,
        workspace: Workspace,
        keep_going: Callable[[str], bool],
        preload: Preload | None = None,
    ) -> Outcome:
        """Runs one job. `keep_going(stage)` is asked a few times a second, and False kills it.

        Raises SandboxError for a fault that is the server's and not the job's.
        """
        workspace = Workspace(workspace.root.absolute())
        watch = _Watch(workspace, lambda stage: not self._closed and keep_going(stage))
        packages = str(preload.packages) if preload else ""
        request = Start(
            str(workspace.root), self._limits, self._private, self._working_folder, packages
        )
        with self._started(request, watch) as job:
            ended = None if job is None else _await_end(*job, watch, preload)
        if ended is None or watch.stopped or self._closed:
            outcome = Outcome(Report(stage=watch.stage), ended.log if ended else "", stopped=True)
        elif ended.setup_error:
            raise SandboxError(f"A job's process could not be confined:\n{ended.setup_error}")
        else:
            report = self._verdict(workspace, ended, output.read_stage(workspace, watch.stage))
            cause = f"{report.failure.message}\n\n" if report.failure else ""
            outcome = Outcome(report, cause + ended.log + ended.stacks)
        output.remove_all_but(workspace, outcome.report)
        return outcome

    def _verdict(self, workspace: Workspace, ended: Exited, stage: str) -> Report:
        try:
            if not (ended.exceeded or ended.exit_code) and os.path.lexists(workspace.report):
                return output.read_report(workspace)
            failure = postmortem.explain(ended, self._limits, workspace)
            if not os.path.lexists(workspace.interim_report):
                return Report(failure, stage)
            return output.read_report(workspace, interim=True).without_optional(failure.message)
        except output.InvalidOutput as error:
            message = f"The job's process {error}. A model must leave the job's own files alone."
            return Report(Failure("invalid_output", message), stage)

    @contextmanager
    def _started(self, request: Start, watch: _Watch) -> Iterator[tuple[socket.socket, int] | None]:
        """Yields the socket to a job's supervisor and the job's pid, or None if stopped first."""
        # The first failure may only mean that the fork server was killed while it was idle.
        for last_try in (False, True):
            with self._channel() as (channel, server):
                pid = None
                try:
                    with suppress(BrokenPipeError):
                        messages.send(channel, request)
                    if server is not None and watch.wait(channel, _START_SECONDS):
                        pid = messages.receive(channel, Started).pid
                except (ConnectionError, TimeoutError):
                    said = self._discard(server)
                    if not self._closed:
                        if last_try:
                            raise SandboxError(
                                f"The process that jobs are forked from did not start. {said}"
                            ) from None
                        continue
                yield None if pid is None else (channel, pid)
                return

    @contextmanager
    def _channel(self) -> Iterator[tuple[socket.socket, _ForkServer | None]]:
        ours, theirs = socket.socketpair()
        try:
            with self._state, theirs:
                self.start()
                self._channels.add(ours)
                if server := self._server:
                    server.fork(theirs)
            yield ours, server
        finally:
            with self._state, ours:
                self._channels.discard(ours)
                self._state.notify_all()

    def _discard(self, server: _ForkServer | None) -> str:
        with self._state:
            if server is self._server:
                self._server = None
            return server.stop() if server else ""


class _ForkServer:
    def __init__(self, entry_module: str) -> None:
        self._final_output: str | None = None
        try:
            self._home = Path(tempfile.mkdtemp(prefix="offramp-warm-up-"))
            self._log = tempfile.TemporaryFile()  # noqa: SIM115
            self._control, theirs = socket.socketpair()
            with theirs:
                module = "offramp_service.sandbox.forkserver"
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, entry_module, str(theirs.fileno())],
                    # After one operation on several threads, OpenMP hangs in every fork.
                    env=environment.clean(self._home, threads=1),
                    cwd=self._home,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise SandboxError(f"Cannot start the process for jobs: {error}") from error

    def fork(self, channel: socket.socket) -> None:
        """Asks for a supervisor on `channel`. If the server is dead, the channel just closes."""
        with suppress(ConnectionError):
            socket.send_fds(self._control, [b"."], [channel.fileno()])

    def stop(self) -> str:
        """Returns how it ended and what it printed. Supervisors that it forked go on."""
        if self._final_output is None:
            self._process.kill()
            self._process.wait()
            self._control.close()
            shutil.rmtree(self._home, ignore_errors=True)
            with self._log:
                self._log.seek(0)
                printed = output.clip(self._log.read().decode(errors="replace"), 4000)
            self._final_output = f"It printed:\n{printed}" if printed else "It printed nothing."
        return self._final_output


class _Watch:
    """Waits for a supervisor's next message, and meanwhile asks the caller whether to go on."""

    def __init__(self, workspace: Workspace, keep_going: Callable[[str], bool]) -> None:
        self._workspace = workspace
        self._keep_going = keep_going
        self.stage = STAGES[0]
        self.stopped = False

    def wait(self, channel: socket.socket, seconds: float | None = None) -> bool:
        events = select.poll()
        events.register(channel, select.POLLIN)
        began = time.monotonic()
        while not events.poll(_POLL_MS):
            if seconds is not None and time.monotonic() - began > seconds:
                raise TimeoutError
            self.stage = output.read_stage(self._workspace, self.stage)
            if not self._keep_going(self.stage):
                self.stopped = True
                return False
        return True

    def give_cue(self, channel: socket.socket, cue: threading.Event) -> bool:
        """False if the process ends first, or the caller gives up."""
        events = select.poll()
        events.register(channel, select.POLLIN)
        while not cue.wait(_POLL_MS / 1000):
            self.stopped = not self._keep_going(self.stage)
            if self.stopped or events.poll(0):
                return False
        with suppress(ConnectionError):
            channel.sendall(messages.CUE)
        return True


def _await_end(channel: socket.socket, pid: int, watch: _Watch, preload: Preload | None) -> Exited:
    try:
        if preload is None or watch.give_cue(channel, preload.cue):
            watch.wait(channel)
    finally:
        # Also when `keep_going` raises, the job is dead before the caller removes its folder.
        _hang_up(channel)
        channel.settimeout(_KILL_SECONDS)
        try:
            ended = messages.receive(channel, Exited)
        except (ConnectionError, TimeoutError):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
            raise SandboxError("The process that watched over the job was killed.") from None
    return ended


def _hang_up(channel: socket.socket) -> None:
    with suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
