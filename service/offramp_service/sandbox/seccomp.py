"""A seccomp filter for what Landlock leaves open: sockets, other processes, files' metadata."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import re
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from offramp_service.sandbox import kernel
from offramp_service.sandbox.syscalls import ARCHITECTURES, NEWEST, Architecture

_SET_MODE_FILTER, _GET_ACTION_AVAILABLE = 1, 2
_NEW_LISTENER = 1 << 3
_RECEIVE, _RESPOND, _CONTINUE = 0xC0502100, 0xC0182101, 1

_KILL, _ERRNO, _ASK_SUPERVISOR, _ALLOW = 0x80000000, 0x00050000, 0x7FC00000, 0x7FFF0000
_REFUSE = _ERRNO | errno.EPERM
_ABSENT = _ERRNO | errno.ENOSYS
_PRETEND = _ERRNO | 0

_LOAD, _AND, _RETURN = 0x20, 0x54, 0x06
_IF_EQUAL, _IF_GREATER, _IF_ANY_BIT = 0x15, 0x25, 0x45
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16

_CLONE_THREAD = 0x00010000
_CLONE_NAMESPACES = 0x7E020000
_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE = 8, 15, 1024
_TERMINAL_IOCTLS = 0x5400

_OUTRIGHT = (
    # The network. io_uring would make the same calls out of the filter's sight.
    (_REFUSE, "socket connect bind io_uring_setup"),
    # Other processes, and what they share by user id.
    (_REFUSE, "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd"),
    (_REFUSE, "tkill pidfd_send_signal migrate_pages move_pages add_key keyctl request_key"),
    (_REFUSE, "shmget shmat shmctl semget semop semtimedop semctl"),
    (_REFUSE, "msgget msgsnd msgrcv msgctl mq_open mq_unlink inotify_add_watch fanotify_init"),
    # Leaving the process group, which is killed as one.
    (_REFUSE, "setsid setpgid"),
    # Parts of the kernel that no model needs.
    (_REFUSE, "unshare setns bpf perf_event_open userfaultfd syslog"),
    # Changes to a file that Landlock does not see, or did not at first.
    (_REFUSE, "truncate utime utimes futimesat"),
    # Memory and disk that the limits would miss, and a `clone` whose flags the filter cannot
    # read. Callers fall back to other calls.
    (_ABSENT, "memfd_create memfd_secret clone3"),
    (_ERRNO | errno.EOPNOTSUPP, "fallocate"),
    # These reach any file or process of the server's user. `shutil.copy` and thread pools make
    # them in passing, so they succeed and do nothing.
    (_PRETEND, "chmod fchmod fchmodat chown fchown lchown fchownat"),
    (_PRETEND, "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"),
    (_PRETEND, "setpriority ioprio_set sched_setaffinity sched_setattr sched_setparam"),
    (_PRETEND, "sched_setscheduler"),
)

_Code = list[bytes]


def available() -> bool:
    if not kernel.LINUX or platform.machine() not in ARCHITECTURES or sys.maxsize < 2**32:
        return False
    try:
        _seccomp(_GET_ACTION_AVAILABLE, 0, struct.pack("=I", _KILL))
    except OSError:
        return False
    return True


def install() -> int | None:
    """Filters this process and all that it starts.

    Returns a descriptor on which each attempt to start a process waits for `answer_fork`. There is
    none before Linux 5.5, or inside a container whose runtime listens in the same way.
    """
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) >= (5, 5):
        with suppress(OSError):
            return _load(_ASK_SUPERVISOR, _NEW_LISTENER)
    _load(_ALLOW, 0)
    return None


def answer_fork(listener: int, may_fork: Callable[[], bool]) -> None:
    # Either call fails if a signal has interrupted the caller, which then asks again.
    with suppress(FileNotFoundError):
        request = bytearray(80)
        fcntl.ioctl(listener, _RECEIVE, request)
        error, flags = (0, _CONTINUE) if may_fork() else (-errno.EAGAIN, 0)
        fcntl.ioctl(listener, _RESPOND, request[:8] + struct.pack("=qiI", 0, error, flags))


def _program(architecture: Architecture, on_fork: int) -> _Code:
    code = [
        _step(_LOAD, _ARCHITECTURE_AT),
        _step(_IF_EQUAL, architecture.audit_id, yes=1),
        _step(_RETURN, _KILL),
        _step(_LOAD, _NUMBER_AT),
        *_return_if(_IF_GREATER, NEWEST, _ABSENT),
    ]
    for calls, body in _rules(on_fork):
        for number in map(architecture.number, calls.split()):
            if number is not None:
                code += [_step(_IF_EQUAL, number, no=len(body)), *body]
    return [*code, _step(_RETURN, _ALLOW)]


def _rules(on_fork: int) -> Iterator[tuple[str, _Code]]:
    for verdict, calls in _OUTRIGHT:
        yield calls, [_step(_RETURN, verdict)]
    me = os.getpid()
    yield "kill", _by_argument(0, (me, -me, 0), _ALLOW, _REFUSE)
    yield "tgkill rt_sigqueueinfo rt_tgsigqueueinfo", _by_argument(0, (me,), _ALLOW, _REFUSE)
    yield "prlimit64", _by_argument(0, (0,), _ALLOW, _REFUSE)
    # `shutil.copy2` gives times and must succeed. `Path.touch` gives none, and creates the file
    # only if this fails.
    yield "utimensat", _by_argument(2, (0,), _REFUSE, _PRETEND)
    # The owner of a descriptor gets signals, and a lease stalls whoever opens the file.
    yield "fcntl", _by_argument(1, (_F_SETOWN, _F_SETOWN_EX, _F_SETLEASE), _REFUSE, _ALLOW)
    hiding = (kernel.PR_SET_PDEATHSIG, kernel.PR_SET_DUMPABLE)
    yield "prctl", _by_argument(0, hiding, _REFUSE, _ALLOW)
    # asyncio needs a pair of streams. One of datagrams could send to any local socket.
    yield "socketpair", _by_argument(1, (socket.SOCK_STREAM,), _ALLOW, _REFUSE, mask=0xF)
    yield "ioctl", _by_argument(1, (_TERMINAL_IOCTLS,), _ALLOW, _ERRNO | errno.ENOTTY, mask=0xFF00)
    yield "fork vfork", [_step(_RETURN, on_fork)]
    clone = [
        _step(_LOAD, _ARGUMENTS_AT),
        *_return_if(_IF_ANY_BIT, _CLONE_NAMESPACES, _REFUSE),
        *_return_if(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW),
        _step(_RETURN, on_fork),
    ]
    yield "clone", clone


def _by_argument(
    index: int, values: tuple[int, ...], then: int, otherwise: int, mask: int = -1
) -> _Code:
    """Decides by the low half of an argument, which is all that the kernel reads of an `int`."""
    code = [_step(_LOAD, _ARGUMENTS_AT + 8 * index), _step(_AND, mask)]
    for value in values:
        code += _return_if(_IF_EQUAL, value, then)
    return [*code, _step(_RETURN, otherwise)]


def _return_if(test: int, value: int, verdict: int) -> _Code:
    return [_step(test, value, no=1), _step(_RETURN, verdict)]


def _step(operation: int, value: int, *, yes: int = 0, no: int = 0) -> bytes:
    """One instruction of classic BPF. A test skips `yes` or `no` further ones."""
    return struct.pack("=HBBI", operation, yes, no, value & 0xFFFFFFFF)


def _load(on_fork: int, flags: int) -> int:
    code = _program(ARCHITECTURES[platform.machine()], on_fork)
    buffer = ctypes.create_string_buffer(b"".join(code))
    return _seccomp(_SET_MODE_FILTER, flags, struct.pack("HP", len(code), ctypes.addressof(buffer)))


def _seccomp(operation: int, flags: int, argument: bytes) -> int:
    number = ARCHITECTURES[platform.machine()].number("seccomp")
    assert number is not None
    return kernel.syscall(number, operation, flags, argument)
