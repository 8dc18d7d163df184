"""Enters in the database what a survey found. It applies no retention, and so loses nothing."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from offramp_service.base.logs import log
from offramp_service.blobs import garbage, snapshots
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import BEST, LATEST, Job, Result, State
from offramp_service.db.schema import tombstones
from offramp_service.jobs.lifecycle import Lifecycle
from offramp_service.jobs.reindex.survey import Survey
from offramp_service.runs import marks, pointer_objects, pointers, ranking, removal, series
from offramp_service.runs.pointers import Pointer


@dataclass(frozen=True)
class Adoption:
    survey: Survey
    lifecycle: Lifecycle
    is_behind: bool
    """Whether the storage knows better. Otherwise only what the database lacks is taken."""

    def adopt(self, tx: Transaction, job_id: str) -> bool:
        """Make one of the job's complete attempts the one that counts, if that is news."""
        attempts = self.survey.exports[job_id]
        found = max(attempts, key=self._merit)
        known = records.find(tx, job_id)
        if not (self._improves(known, found) if known else self._is_wanted(tx, found)):
            return False
        garbage.spare(tx, found.prefix or "")
        job = self._complete(tx, known, found) if known else self._insert(tx, found)
        if job.state is State.SUCCEEDED:
            ranking.rank(tx, job)
            for other in attempts:
                if other is not found:
                    garbage.discard(tx, other.prefix)
        self.protect(tx, job_id)
        tx.afterwards(lambda: log.info("job adopted", job_id=job_id, run=job.run))
        return True

    def protect(self, tx: Transaction, job_id: str) -> None:
        """Give a job the marks that it has in the storage. No pin is ever lifted."""
        for pointer in self._names.get(job_id, ()):
            job = records.find(tx, job_id)
            if job is None or job.run != pointer.run or pointer.name == LATEST:
                continue
            if not self.is_behind and pointers.target(tx, job.run, pointer.name):
                continue
            if pointer.name != BEST:
                marks.restore(tx, job, pointer.name, pointer.history)
            elif job.state is State.SUCCEEDED:
                pointers.point(tx, job.run, BEST, job.id)

    def drop_missing(self, tx: Transaction, job_id: str, prefix: str) -> bool:
        """Note that a folder is gone, unless the job has another by now."""
        job = records.find(tx, job_id)
        if job is None or job.prefix != prefix:
            return False
        if job.state is State.SUCCEEDED:
            removal.note_missing(tx, job)
        else:
            records.update(tx, job, prefix=None, artifacts={})
        return True

    def renew_pointers(self, tx: Transaction, run: str) -> None:
        """Have those of the run's pointers written that the storage lacks or has otherwise."""
        ranking.update_pointers(tx, run)
        for pointer in pointers.of_runs(tx, [run]):
            stored = self.survey.pointers.get((run, pointer.name))
            job = records.find(tx, pointer.job_id or "")
            if job and stored != pointer_objects.target(job, pointer.history):
                pointers.rewrite(tx, pointer)

    @cached_property
    def _names(self) -> dict[str, list[Pointer]]:
        names = defaultdict(list)
        for (run, name), target in self.survey.pointers.items():
            names[target.job_id].append(Pointer(run, name, target.job_id, target.stored_history))
        return names

    def _merit(self, attempt: Job) -> tuple[bool, bool, int]:
        named = (self.survey.pointers[p.run, p.name] for p in self._names.get(attempt.id, ()))
        is_named = pointer_objects.target(attempt).folder in {each.folder for each in named}
        return attempt.state is State.SUCCEEDED, is_named, attempt.attempts

    def _improves(self, known: Job, found: Job) -> bool:
        if not self.is_behind or known.run != found.run or known.prefix == found.prefix:
            return False
        has_no_files = known.prefix not in self.survey.folders
        if found.state is State.SUCCEEDED:
            return has_no_files or known.state is not State.SUCCEEDED
        return has_no_files and known.state is not State.SUCCEEDED

    def _is_wanted(self, tx: Transaction, found: Job) -> bool:
        """A job that was removed on purpose stays so, unless the storage shows it protected."""
        if not records.is_gone(tx, found.id):
            return True
        if (removed := records.in_history(tx, found.id)) and removed.removal == "missing":
            return True
        names = {pointer.name for pointer in self._names.get(found.id, ())}
        return self.is_behind and bool(names - {LATEST, BEST})

    def _insert(self, tx: Transaction, job: Job) -> Job:
        tx.execute(tombstones.delete().where(tombstones.c.job_id == job.id))
        records.insert(tx, job)
        ranking.open_run(tx, job)
        if job.series:
            series.extend(tx, job.series, job)
        return job

    def _complete(self, tx: Transaction, job: Job, found: Job) -> Job:
        """The database has the job as it was before this attempt ended."""
        if job.draft == found.prefix:
            job = records.update(tx, job, draft=None)
        if job.state is not State.SUCCEEDED:
            garbage.discard(tx, job.prefix)
        job = self.lifecycle.end(
            tx,
            job,
            found.state,
            found.error,
            stage="",
            prefix=found.prefix,
            artifacts=found.artifacts,
            attempts=max(job.attempts, found.attempts),
            notices=(),
            **{name: getattr(found, name) for name in Result.KEPT},
        )
        if job.series is None and found.series:  # Its rank 0 had not arrived.
            job = records.update(
                tx, job, spec=found.spec, submit_micros=found.submit_micros, series=found.series
            )
            series.extend(tx, found.series, job)
        # Without the record of its other parts, it must not be queued when they are sent again.
        return job if job.is_whole else snapshots.give_up(tx, job)
