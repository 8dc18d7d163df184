"""Gets a run's newest weights back, from this node's spool or from the server."""

from __future__ import annotations

import hashlib
import logging
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from offramp.client import Client
from offramp.config import names, settings
from offramp.errors import (
    AuthenticationError,
    IntegrityError,
    JobNotFound,
    ServerUnavailable,
    SnapshotError,
    WaitTimeout,
)
from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.format.assemble import Region, assemble
from offramp.snapshot.format.description import WEIGHTS
from offramp.snapshot.format.tensors import load_state_dict
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Phase, Record, in_memory

log = logging.getLogger("offramp")

_ARRIVAL_SECONDS = 60.0


class Restored(NamedTuple):
    """What `restore` found.

    Attributes:
        state_dict: The weights, on the CPU.
        step: The step with which they were submitted.
    """

    state_dict: dict[str, Any]
    step: int | None


def restore(
    run: str,
    address: str | None = None,
    *,
    token: str | None = None,
    spool_dir: str | os.PathLike[str] | None = None,
    name: str | None = None,
    wait: float = 600.0,
) -> Restored:
    """Get back the weights that a run submitted last, to resume training from them.

    They come from this node's spool or from the server, whichever has the newer ones. With the
    server down, the spool's newest are returned with a warning.

    Args:
        run: The run's name.
        address: As for `Client`.
        token: As for `Client`.
        spool_dir: As for `Client`.
        name: Consider only jobs that were submitted with this `name`.
        wait: How many seconds a newer job gets to end, since it has no weights to give until then.

    Returns:
        The weights and their step.

    Raises:
        JobNotFound: The run has no weights, here or on the server.
        ServerUnavailable: The server does not answer, and the spool has none.
    """
    spool = Spool(settings.spool_dir(spool_dir))
    client = Client(address, token=token, spool_dir=spool.folder)

    def wanted(status: JobStatus) -> bool:
        return status.run == run and name in (None, status.name)

    names.check_run(run)
    with ExitStack() as files:
        local = next(_on_this_node(spool, wanted, files), None)
        try:
            for status in filter(wanted, client.statuses(run, newest_first=True)):
                if local is not None and not _is_newer(status, local.status):
                    break
                if restored := _from_server(client, status, wait):
                    return restored
        except (ServerUnavailable, AuthenticationError) as error:
            if local is None:
                raise
            log.warning("Offramp: %s Restoring from the spool, which may be behind it.", error)
        if local is None:
            named = "" if name is None else f" named {name!r}"
            raise JobNotFound(f"The run {run!r} has no weights{named}, here or on the server.")
        with tempfile.TemporaryDirectory(dir=spool.folder) as folder:
            assemble(local.parts, Path(folder))
            return Restored(load_state_dict(Path(folder, WEIGHTS)), local.status.step)


def has_weights(run: str, client: Client, spool_dir: Path) -> bool:
    """Whether `restore` has anything to go on. Raises rather than say no to an absent server."""
    spool = Spool(spool_dir)
    if any(r.submission.run == run and not spool.is_abandoned(r) for r in spool.records()):
        return True
    return any(
        WEIGHTS in status.artifacts or status.state in (JobState.QUEUED, JobState.RUNNING)
        for status in client.statuses(run, newest_first=True)
    )


@dataclass(frozen=True)
class _Local:
    status: JobStatus
    parts: list[dict[str, Region]]


def _is_newer(remote: JobStatus, local: JobStatus) -> bool:
    assert remote.submitted_at is not None
    assert local.submitted_at is not None
    return remote.id != local.id and remote.submitted_at > local.submitted_at


def _from_server(client: Client, status: JobStatus, wait: float) -> Restored | None:
    with suppress(JobNotFound):  # Retention may take it meanwhile.
        job = client.job(status.id)
        if status.state in (JobState.QUEUED, JobState.RUNNING):
            try:
                status = job.wait(wait)
            except WaitTimeout as error:
                log.warning("Offramp: %s Restoring older weights instead.", error)
        if WEIGHTS in status.artifacts:
            if status.error is not None:
                log.warning(
                    "Offramp: restoring from job %s, which failed: %s", job.id, status.error
                )
            return Restored(job.state_dict(), status.step)
    return None


def _on_this_node(
    spool: Spool, wanted: Callable[[JobStatus], bool], files: ExitStack
) -> Iterator[_Local]:
    """The snapshots that are here whole and undamaged, newest first."""
    _await_arrivals(spool, wanted)
    jobs: dict[str, list[Record]] = defaultdict(list)
    for record in spool.records():
        if record.chunks and not record.submission.dry_run and wanted(record.status()):
            jobs[record.submission.job_id].append(record)
    for records in reversed(jobs.values()):
        records.sort(key=lambda record: record.submission.rank)
        part = records[0].submission.part
        if len(records) == (part.world_size if part else 1):
            try:
                yield _Local(records[0].status(), [_open(spool, r, files) for r in records])
            except FileNotFoundError:
                continue  # The server has just taken it.
            except (IntegrityError, SnapshotError) as error:
                log.warning("Offramp: passing over %s. %s", records[0].submission.label, error)


def _await_arrivals(spool: Spool, wanted: Callable[[JobStatus], bool]) -> None:
    """An uploader may still be writing the last snapshots of a trainer that has just died."""
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    while time.monotonic() < deadline and any(
        record.phase is Phase.ARRIVING
        and wanted(record.status())
        and not spool.is_abandoned(record)
        for record in (*in_memory.values(), *spool.records())
    ):
        time.sleep(0.02)


def _open(spool: Spool, record: Record, files: ExitStack) -> dict[str, Region]:
    descriptor = files.enter_context(spool.data(record.submission).open("rb")).fileno()
    for name, chunks in record.chunks.items():
        for chunk in chunks:
            data = Region(descriptor, chunk.start, chunk.size).read(0, chunk.size)
            if hashlib.sha256(data).hexdigest() != chunk.sha256:
                raise IntegrityError(f"Its {name} was damaged in the spool.")
    return {
        name: Region(descriptor, e.start, e.size) for name, e in record.submission.files.items()
    }
