"""Assembles a snapshot while it is still being uploaded, so that its job can begin at once.

It takes no ticket and no slot, and whatever goes wrong here only costs the job its head start.
"""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from offramp.snapshot.format.assemble import assemble
from offramp.snapshot.format.description import Description
from offramp_service.backend import Backend
from offramp_service.base.logs import log
from offramp_service.base.scratch import remove_tree
from offramp_service.blobs import announcements, chunks
from offramp_service.db import records
from offramp_service.db.model import Digest, Part, State
from offramp_service.jobs.pools import Pool, route
from offramp_service.worker import sources

PATIENCE_SECONDS = 30
"""How long to wait for the next chunk, and after the last one for the job."""

_POLL_SECONDS = 0.25
_ROOM_FACTOR = 4  # The chunks and the job's files may need the same disk, and come first.


class _GivenUp(Exception):
    pass


class _HeadStart:
    def __init__(
        self, backend: Backend, pool: Pool, most_bytes: int | None, job_id: str, parts: list[Part]
    ) -> None:
        self.job_id = job_id
        self.parts = parts
        self.folder = backend.scratch.new_path()
        self._backend = backend
        self._last_chunk = time.monotonic()
        self._is_dropped = False
        self.no_more_chunks = threading.Event()
        self._threads = ThreadPoolExecutor(sources.READ_AHEAD + 2, thread_name_prefix="head-start")
        self.assembly = self._threads.submit(self._assemble, pool, most_bytes)

    @property
    def has_stalled(self) -> bool:
        return time.monotonic() - self._last_chunk > PATIENCE_SECONDS

    def drop(self) -> None:
        self._is_dropped = True
        self.no_more_chunks.set()
        self.assembly.add_done_callback(lambda _: remove_tree(self.folder))
        self._threads.shutdown(wait=False)

    def _assemble(self, pool: Pool, most_bytes: int | None) -> Description:
        files = sources.open_parts(self.parts, sources.ChunkCache(self._threads, self._load))
        size = sources.check_size(files, most_bytes)
        if shutil.disk_usage(self._backend.scratch.root).free < _ROOM_FACTOR * size:
            raise _GivenUp("the disk has little room")
        needs = sources.needs(files[0])
        with self._backend.database.read() as tx:
            if any(pool.misfit(needs)) and route(tx, needs, pool).pool != pool:
                raise _GivenUp("other workers fit the job better")
        self.folder.mkdir(mode=0o700)
        return assemble(files, self.folder)

    def _load(self, digest: Digest) -> bytes:
        while not self._is_dropped:
            is_last_try = self.has_stalled or self.no_more_chunks.is_set()
            with self._backend.database.read() as tx:
                key = chunks.locate(tx, [digest]).get(digest)
            if key:
                self._last_chunk = time.monotonic()
                return sources.fetch(self._backend.storage, digest, key)
            if is_last_try:
                break
            self.no_more_chunks.wait(_POLL_SECONDS)
        raise _GivenUp("its chunks stopped coming")


class HeadStarts:
    """A worker has one at a time."""

    def __init__(self, backend: Backend, pool: Pool, most_bytes: int | None) -> None:
        self._backend = backend
        self._most_bytes = most_bytes
        self._pool = pool
        self._lock = threading.Lock()
        self._current: _HeadStart | None = None

    def tend(self, worker: str, *, may_begin: bool) -> None:
        """Drop one that has lost its use, and begin the next. For one thread only."""
        if (current := self._current) and not self._is_of_use(current, worker):
            self.drop()
        if self._current or not may_begin:
            return
        database = self._backend.database
        with database.read() as tx:
            if announcements.unattended(tx) is None:
                return
        with database.write() as tx:
            if (job_id := announcements.unattended(tx)) is None:
                return
            parts = announcements.attend(tx, job_id, worker)
        self._current = _HeadStart(self._backend, self._pool, self._most_bytes, job_id, parts)

    def take(
        self, parts: list[Part], folder: Path, check: Callable[[], None]
    ) -> Description | None:
        """If these very parts are being assembled, wait for that, and move them to `folder`.

        `check` is called meanwhile, and may raise.
        """
        with self._lock:
            if (found := self._current) is None or found.parts != parts:
                return None
            self._current = None
        found.no_more_chunks.set()
        try:
            while not wait([found.assembly], _POLL_SECONDS).done:
                check()
            if problem := found.assembly.exception():
                log.info("job has no head start", reason=str(problem))
                return None
            found.folder.rename(folder)
            log.info("job has a head start")
            return found.assembly.result()
        finally:
            found.drop()

    def drop(self) -> None:
        with self._lock:
            current, self._current = self._current, None
        if current:
            current.drop()

    def _is_of_use(self, head_start: _HeadStart, worker: str) -> bool:
        with self._backend.database.read() as tx:
            job = records.find(tx, head_start.job_id)
        if job and job.worker == worker:
            return job.stage == "rebuild"  # Its attempt is about to take it.
        has_failed = head_start.assembly.done() and head_start.assembly.exception()
        is_to_come = job is None or job.state in (State.PENDING, State.QUEUED)
        return is_to_come and not (has_failed or head_start.has_stalled)
