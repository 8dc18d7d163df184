"""Says why a job's process died without a word, and where in the submitter's code it was."""

from __future__ import annotations

import re
import signal

import msgspec

from offramp.snapshot.origin import is_user_file
from offramp_export.manifest import Failure
from offramp_export.workspace import Workspace
from offramp_service.sandbox import output, usage
from offramp_service.sandbox.limits import Limits
from offramp_service.sandbox.messages import Exited

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_MAX_SOURCES_BYTES = 64 * 2**20


def explain(ended: Exited, limits: Limits, workspace: Workspace) -> Failure:
    code, message = _limit(ended.exceeded, limits) if ended.exceeded else _crash(ended.exit_code)
    return Failure(code, message, output.clip(_traceback(ended.stacks, workspace)))


def _limit(name: str, limits: Limits) -> tuple[str, str]:
    code, what, variable = {
        "seconds": ("timeout", f"timed out: it ran for more than {limits.seconds:g} s", "SECONDS"),
        "memory_bytes": (
            "out_of_memory",
            f"exceeded its memory limit of {_size(limits.memory_bytes)}",
            "MEMORY_BYTES",
        ),
        "output_bytes": (
            "output_limit",
            f"wrote more than its limit of {_size(limits.output_bytes)} "
            f"in {usage.MAX_FILES:,} files",
            "OUTPUT_BYTES",
        ),
        "processes": (
            "process_limit",
            f"tried to run more than its limit of {limits.processes} processes",
            "PROCESSES",
        ),
        "threads": (
            "process_limit",
            f"started more than its limit of {limits.all_threads} threads",
            "THREADS",
        ),
    }[name]
    return code, (
        f"The job {what}, and was stopped. If the model needs that much, raise "
        f"OFFRAMP_JOB_{variable} on the server and retry the job."
    )


def _crash(exit_code: int) -> tuple[str, str]:
    if exit_code >= 0:
        return "crashed", (
            f"The job's process exited with status {exit_code} before the export was done. "
            "`offramp logs` shows what it printed."
        )
    if exit_code == -signal.SIGKILL:
        return "crashed", (
            "The job's process was killed by SIGKILL, most likely because the worker's machine ran "
            "out of memory. Give it more, or run fewer jobs on it at once, and retry the job."
        )
    names = {member.value: member.name for member in signal.Signals}
    return "crashed", (
        f"The job's process crashed with {names.get(-exit_code, f'signal {-exit_code}')} "
        f"({signal.strsignal(-exit_code)}). `offramp logs` shows the stack of each thread."
    )


def _traceback(stacks: str, workspace: Workspace) -> str:
    """The submitter's frames, from the thread that got the signal or else from any other."""
    threads = sorted(stacks.split("\n\n"), key=lambda thread: "Current thread" not in thread)
    for thread in threads:
        if frames := [frame for frame in _FRAME.findall(thread) if is_user_file(frame[0])]:
            break
    else:
        return ""
    sources = _sources(workspace)
    lines = []
    for file, number, function in reversed(frames):
        lines.append(f'  File "{file}", line {number}, in {function}')
        at = int(number[:9])
        lines += (
            f"    {text.strip()}" for text in sources.get(file, "").split("\n")[at - 1 : at] if text
        )
    return "\n".join(lines)


def _sources(workspace: Workspace) -> dict[str, str]:
    """The submitter's files are on another machine, so the pipeline leaves their text here."""
    data = output.read_plain(workspace.output / "sources.json", _MAX_SOURCES_BYTES)
    try:
        return msgspec.json.decode(data or b"{}", type=dict[str, str])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}


def _size(count: int) -> str:
    return f"{count / 2**30:.3g} GiB" if count >= 1000 * 2**20 else f"{count / 2**20:.3g} MiB"
