"""The ways in which a job leaves its run: retention, pruning and deletion."""

from __future__ import annotations

from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from offramp_service.base.errors import NotFound, WrongState
from offramp_service.base.logs import log
from offramp_service.blobs import garbage, graphs, snapshots
from offramp_service.db import records, schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Policy, State
from offramp_service.db.schema import job_logs, jobs, parts, tombstones
from offramp_service.runs import marks, pointers, ranking, retention


def apply_retention(tx: Transaction, job: Job) -> None:
    """Remove what the job's series has too many of, and bring `latest` and `best` up to date."""
    if job.spec.policy.removes:
        for each in retention.surplus(successes_beside(tx, job), job.spec.policy):
            _retire(tx, each)
    ranking.update_pointers(tx, job.run)


def successes_beside(tx: Transaction, job: Job) -> list[Job]:
    """The successful jobs of the job's series."""
    if job.series is None:
        return []
    return records.select(tx, jobs.c.series == job.series, jobs.c.state == State.SUCCEEDED.value)


def prunable(tx: Transaction, run: str, policy: Policy | None) -> list[Job]:
    """What one policy, by default the run's, lets go of all the run's series together."""
    if (own := ranking.policy_of(tx, run)) is None:
        raise NotFound(f"There is no run {run!r}.")
    successes = records.select(tx, records.listed(run, State.SUCCEEDED))
    return retention.surplus_of_all(successes, own if policy is None else policy)


def prune(tx: Transaction, run: str, policy: Policy | None, agreed: Collection[str]) -> list[Job]:
    removed = [job for job in prunable(tx, run, policy) if job.id in agreed]
    for job in removed:
        _retire(tx, job)
    ranking.update_pointers(tx, run)
    return removed


def delete(tx: Transaction, job: Job) -> None:
    if not job.state.is_final:
        raise WrongState(f"Job {job.id} is {job.state.name}. Cancel it or wait for it first.")
    if job.pinned:
        raise WrongState(f"Job {job.id} is pinned. Unpin it first.")
    if job.aliases:
        raise WrongState(f"Job {job.id} has the alias {job.aliases[0]!r}. Move or remove it first.")
    garbage.discard(tx, job.prefix)
    _drop_pointers(tx, job)
    _drop_rows(tx, job)
    tx.execute(tombstones.insert().values(job_id=job.id))
    if not job.spec.dry_run:
        ranking.update_pointers(tx, job.run)
        if records.first(tx, records.listed(job.run)) is None:
            _forget_run(tx, job.run)


def note_missing(tx: Transaction, job: Job) -> None:
    """Move a successful job whose files are gone to the history. It returns if they do."""
    _drop_pointers(tx, job)
    _keep_as_history(tx, msgspec.structs.replace(job, removal="missing", kept_until=None))


def _drop_pointers(tx: Transaction, job: Job) -> None:
    for name in marks.pointer_names(job):
        pointers.point(tx, job.run, name, None)


def _retire(tx: Transaction, job: Job) -> None:
    garbage.discard(tx, job.prefix)
    _keep_as_history(tx, msgspec.structs.replace(job, removal="retention"))


def _keep_as_history(tx: Transaction, job: Job) -> None:
    _drop_rows(tx, job)
    record = msgspec.msgpack.encode(msgspec.structs.replace(job, artifacts={}, prefix=None))
    row = {"job_id": job.id, "run": job.run, "submit_micros": job.submit_micros, "record": record}
    tx.execute(tombstones.insert(), row)


def _drop_rows(tx: Transaction, job: Job) -> None:
    if job.holds_snapshot:
        snapshots.give_up(tx, job)
    for column in (parts.c.job_id, job_logs.c.job_id, jobs.c.id):
        tx.execute(column.table.delete().where(column == job.id))
    tx.afterwards(lambda: log.info("job deleted", job_id=job.id, run=job.run))


def _forget_run(tx: Transaction, run: str) -> None:
    for column in (schema.runs.c.name, schema.series.c.run, schema.members.c.run):
        tx.execute(column.table.delete().where(column == run))
    history = tombstones.update().where(tombstones.c.run == run)
    tx.execute(history.values(record=sa.null(), run=sa.null(), submit_micros=sa.null()))
    graphs.drop_run(tx, run)
