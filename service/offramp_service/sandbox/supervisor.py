"""The process that starts one job, holds it to its limits, and sees all of it dead."""

from __future__ import annotations

import math
import os
import select
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from offramp_export.workspace import Workspace
from offramp_service.sandbox import child, kernel, messages, seccomp, usage
from offramp_service.sandbox.messages import Exited, Start, Started

MAX_LOG_BYTES = 2**20
_MAX_STACKS_BYTES = 2**18

_MEMORY_INTERVAL = 0.025
_DISK_INTERVAL = 0.25
_NOTICE_SECONDS = 0.5
_QUIET_SECONDS = 0.05


def supervise(channel: socket.socket, entry: ModuleType) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if kernel.LINUX:
        kernel.prctl(kernel.PR_SET_CHILD_SUBREAPER, 1)
    with suppress(ConnectionError):
        supervisor = _Supervisor(channel, messages.receive(channel, Start), entry)
        try:
            messages.send(channel, Started(supervisor.pid))
            supervisor.watch()
        finally:
            exit_code = supervisor.kill_all()
        messages.send(channel, supervisor.ending(exit_code))


class _Capture:
    """A pipe, of which the beginning and the end are kept."""

    def __init__(self, limit: int) -> None:
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._half = limit // 2
        self._kept = bytearray()
        self._dropped = 0
        self.last_read = -math.inf

    def read(self) -> bool:
        """Returns whether there was anything to read."""
        try:
            data = os.read(self.reader, 2**16)
        except BlockingIOError:
            return False
        self._kept += data
        self.last_read = time.monotonic()
        excess = max(len(self._kept) - 2 * self._half, 0)
        del self._kept[self._half : self._half + excess]
        self._dropped += excess
        return bool(data)

    def text(self) -> str:
        while self.read():
            pass
        gap = f"\n[{self._dropped:,} bytes left out]\n".encode() if self._dropped else b""
        whole = self._kept[: self._half] + gap + self._kept[self._half :]
        return whole.decode(errors="replace").replace("\0", "")


class _Supervisor:
    def __init__(self, channel: socket.socket, request: Start, entry: ModuleType) -> None:
        self._channel = channel
        self._limits = request.limits
        self._output = Workspace(Path(request.workspace)).output
        self._warm_bytes = usage.memory([os.getpid()])
        self._log = _Capture(MAX_LOG_BYTES)
        self._stacks = _Capture(_MAX_STACKS_BYTES)
        self._is_waiting = bool(request.packages)
        cue, self._cue = os.pipe()
        ours, theirs = socket.socketpair()

        def run() -> None:
            channel.close()
            ours.close()
            os.close(self._cue)
            os.close(self._log.reader)
            os.close(self._stacks.reader)
            child.run(entry, request, theirs, self._log.writer, self._stacks.writer, cue)

        self.pid = child.fork(run)
        theirs.close()
        os.close(cue)
        os.close(self._log.writer)
        os.close(self._stacks.writer)
        with ours:
            said, listeners, _, _ = socket.recv_fds(ours, len(child.CONFINED), 1)
        self._confined = said == child.CONFINED
        self._fork_requests = listeners[0] if listeners else None
        self._may_have_forked = self._fork_requests is None
        self._exceeded: str | None = None
        self._notice_given = math.inf

    def watch(self) -> None:
        """Waits until the job exits, the worker hangs up, or a limit is exceeded."""
        pipes = {capture.reader: capture for capture in (self._log, self._stacks)}
        events = select.poll()
        for source in (self._channel, self._fork_requests, *pipes):
            if source is not None:
                events.register(source, select.POLLIN)
        spent = disk_measured = 0.0
        measured = time.monotonic()
        while not (self._has_exited() or self._notice_is_over()):
            interval = _DISK_INTERVAL if self._is_waiting else _MEMORY_INTERVAL
            # The pipes close a moment before the process can be seen to have exited.
            for descriptor, event in events.poll(1000 * interval if pipes else 1):
                if descriptor == self._channel.fileno():
                    if not self._pass_on_cue():
                        return
                    spent = disk_measured = 0.0
                elif descriptor == self._fork_requests and event & select.POLLIN:
                    seccomp.answer_fork(descriptor, self._may_fork)
                elif descriptor not in pipes or not pipes[descriptor].read():
                    events.unregister(descriptor)
                    pipes.pop(descriptor, None)
            if (passed := time.monotonic() - measured) >= _MEMORY_INTERVAL:
                measured += passed
                # Time for which the whole container was paused is not the job's.
                spent += min(passed, 1)
                if disk := spent - disk_measured >= _DISK_INTERVAL:
                    disk_measured = spent
                if exceeded := self._measure(spent, disk):
                    self._give_notice(exceeded)

    def kill_all(self) -> int:
        # The job is not reaped yet, so the id of its group cannot have passed to another.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        _, status = os.waitpid(self.pid, 0)
        with suppress(ChildProcessError):
            while True:
                if os.waitpid(-1, os.WNOHANG)[0] == 0:
                    # Without seccomp a process can leave the group, but it is still ours.
                    for pid in usage.descendants(os.getpid()):
                        with suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
        return os.waitstatus_to_exitcode(status)

    def ending(self, exit_code: int) -> Exited:
        exceeded = self._exceeded
        too_much = usage.exceeds_disk(self._output, (), self._limits.output_bytes)
        if not exceeded and (too_much or exit_code == -signal.SIGXFSZ):
            exceeded = "output_bytes"
        log = self._log.text()
        setup_error = "" if self._confined else log or f"It ended with status {exit_code}."
        return Exited(exit_code, exceeded, log, self._stacks.text(), setup_error)

    def _pass_on_cue(self) -> bool:
        """False if the worker has hung up instead."""
        self._is_waiting = False
        if said := self._channel.recv(1):
            with suppress(BrokenPipeError):
                os.write(self._cue, said)
        return bool(said)

    def _may_fork(self) -> bool:
        # Notice comes before the refusal: `subprocess` blocks signals until its fork returns.
        if len(self._processes()) >= self._limits.processes:
            self._give_notice("processes")
        self._may_have_forked = True
        return not self._exceeded

    def _give_notice(self, exceeded: str) -> None:
        if not self._exceeded:
            self._exceeded, self._notice_given = exceeded, time.monotonic()
            os.kill(self.pid, child.SHOW_STACKS)

    def _notice_is_over(self) -> bool:
        """Whether a job past its limit has written its stacks, or has had its chance."""
        now, written = time.monotonic(), self._stacks.last_read
        has_written = self._notice_given < written < now - _QUIET_SECONDS
        return has_written or now - self._notice_given > _NOTICE_SECONDS

    def _measure(self, seconds: float, disk: bool) -> str | None:
        limits, pids = self._limits, self._processes()
        if seconds > limits.seconds and not self._is_waiting:
            return "seconds"
        if len(pids) > limits.processes:
            return "processes"
        if usage.threads(pids) > limits.all_threads:
            return "threads"
        if usage.exceeds_memory(pids, limits.memory_bytes + self._warm_bytes):
            return "memory_bytes"
        if disk and usage.exceeds_disk(self._output, pids, limits.output_bytes):
            return "output_bytes"
        return None

    def _processes(self) -> list[int]:
        return usage.descendants(os.getpid()) if self._may_have_forked else [self.pid]

    def _has_exited(self) -> bool:
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == self.pid:
                return True
            os.waitpid(ended.si_pid, 0)
        return False
