"""The job's own process, from its fork to the first line of the pipeline."""

from __future__ import annotations

import faulthandler
import os
import resource
import runpy
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from offramp_export.workspace import Workspace
from offramp_service.sandbox import environment, kernel, landlock, seccomp
from offramp_service.sandbox.installed import Installed
from offramp_service.sandbox.limits import Limits
from offramp_service.sandbox.messages import Start

CONFINED = b"confined"
SHOW_STACKS = signal.SIGUSR1

_OPEN_FILES = 4096


def fork(body: Callable[[], object]) -> int:
    """Runs `body` in a child that never returns into its parent's code."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        body()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def run(
    entry: ModuleType, request: Start, supervisor: socket.socket, log: int, stacks: int, cue: int
) -> None:
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    workspace = Workspace(Path(request.workspace))
    _move_in(workspace.scratch, request.limits.threads)
    _set_limits(request.limits)
    _show_stacks_on_death(stacks)
    listener = _confine(workspace, request)
    # This also fails if the supervisor died before the parent-death signal was set.
    socket.send_fds(supervisor, [CONFINED], [] if listener is None else [listener])
    supervisor.close()
    if listener is not None:
        os.close(listener)
    if request.packages:
        _put_first_on_path(request.packages)
        entry.preload()
        os.read(cue, 1)
    os.close(cue)
    entry.run(workspace)


def _put_first_on_path(folder: str) -> None:
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))
    runpy.run_path(f"{folder}/sitecustomize.py")  # As a Python that began with this path would.


def _move_in(home: Path, threads: int) -> None:
    os.chdir(home)
    os.umask(0o077)
    variables = environment.clean(home, threads)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.dont_write_bytecode = True
    # Forks share their parent's random state. Only Python's own generator reseeds itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(threads)


def _set_limits(limits: Limits) -> None:
    for kind, wanted in (
        (resource.RLIMIT_FSIZE, limits.output_bytes),
        (resource.RLIMIT_NOFILE, _OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard = resource.getrlimit(kind)
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (value, value))
    # If the machine runs out of memory before the job reaches its limit, the job is what dies.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _show_stacks_on_death(stacks: int) -> None:
    faulthandler.enable(stacks)
    faulthandler.register(SHOW_STACKS, stacks)
    # Python ignores this one, and the failed write would pass for a fault of the conversion.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    faulthandler.register(signal.SIGXFSZ, stacks, chain=True)


def _confine(workspace: Workspace, request: Start) -> int | None:
    if not kernel.LINUX:
        return None
    kernel.drop_privileges()
    kernel.prctl(kernel.PR_SET_PDEATHSIG, signal.SIGKILL)
    if landlock.version():
        private = [workspace.root.parent, *map(Path, request.private)]
        installed = Installed(private, Path(request.working_folder))
        # A rule holds for one inode, and procfs makes new ones for a folder that nobody has open.
        os.open("/proc/self", os.O_PATH)
        packages = [Path(request.packages)] if request.packages else []
        landlock.restrict(
            readable=[*installed.paths(), *packages, Path("/proc/self"), workspace.input],
            writable=[workspace.output, Path(os.devnull)],
        )
    return seccomp.install() if seccomp.available() else None
