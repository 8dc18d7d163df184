"""A run's policy, its best and latest jobs, aliases, pins and deletion."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgspec
import sqlalchemy as sa

from offramp_service.base.errors import NotFound, WrongState
from offramp_service.base.logs import log
from offramp_service.blobs import garbage, graphs, snapshots
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import BEST, LATEST, Job, Policy, State
from offramp_service.db.schema import job_logs, jobs, members, parts, runs, tombstones
from offramp_service.runs import pointers, retention

_RETIRED_SECONDS = 24 * 3600
_RETIRED = "The run's keep_best and keep_last have since removed this job and its files."
_UNDECIDED = -(2**62)


@dataclass
class Run:
    name: str
    policy: Policy
    last_submit_micros: int = 0
    job_counts: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)


def enter(tx: Transaction, job: Job, *, decides: bool) -> None:
    """Note a new job. If it is the one submitted last, its policy holds from now on."""
    row = tx.execute(runs.select().where(runs.c.name == job.run)).first()
    if row and not (decides and job.submit_micros >= row.policy_micros):
        return
    policy = job.spec.policy
    if row and not policy.monitor:  # Pushing one file into a run must not cost it its `best`.
        earlier = _decode(row.policy)
        policy = msgspec.structs.replace(policy, monitor=earlier.monitor, maximize=earlier.maximize)
    encoded = msgspec.msgpack.encode(policy)
    micros = job.submit_micros if decides else _UNDECIDED
    tx.upsert(runs, {"name": job.run, "policy": encoded, "policy_micros": micros})
    if row and (before := _decode(row.policy)) != policy:
        if (before.monitor, before.maximize) != (policy.monitor, policy.maximize):
            _score(tx, records.select(tx, *_successes(job.run)), policy)
        _settle(tx, job.run)


def admit(tx: Transaction, job: Job) -> None:
    """Rank a job that has just succeeded."""
    _score(tx, [job], _policy(tx, job.run))
    _settle(tx, job.run)


def pin(tx: Transaction, job: Job, pinned: bool) -> Job:
    job = records.update(tx, job, pinned=pinned)
    _settle(tx, job.run)
    return job


def set_alias(tx: Transaction, job: Job, alias: str) -> Job:
    if job.state is not State.SUCCEEDED or job.spec.dry_run:
        what = "a dry run" if job.spec.dry_run else job.state.name
        raise WrongState(f"Job {job.id} is {what}. Only a successful export can have an alias.")
    if alias not in job.aliases:
        _take_alias(tx, job.run, alias)
        pointers.point(tx, job.run, alias, job.id)
        job = records.update(tx, job, aliases=tuple(sorted((*job.aliases, alias))))
        _settle(tx, job.run)
    return job


def delete_alias(tx: Transaction, run: str, alias: str) -> None:
    if not _take_alias(tx, run, alias):
        raise NotFound(f"The run {run!r} has no alias {alias!r}.")
    pointers.point(tx, run, alias, None)
    _settle(tx, run)


def delete(tx: Transaction, job: Job) -> None:
    if not job.state.is_final:
        raise WrongState(f"Job {job.id} is {job.state.name}. Cancel it or wait for it first.")
    if job.pinned:
        raise WrongState(f"Job {job.id} is pinned. Unpin it first.")
    if job.aliases:
        raise WrongState(f"Job {job.id} has the alias {job.aliases[0]!r}. Move or remove it first.")
    _remove(tx, job)
    tx.execute(tombstones.insert().values(job_id=job.id))
    _settle(tx, job.run)
    left = sa.exists().where(jobs.c.run == job.run, jobs.c.dry_run == sa.false())
    if not job.spec.dry_run and not tx.execute(sa.select(left)).scalar_one():
        tx.execute(runs.delete().where(runs.c.name == job.run))
        tx.execute(members.delete().where(members.c.run == job.run))
        graphs.drop_run(tx, job.run)


def page(tx: Transaction, after: str, size: int) -> list[Run]:
    query = runs.select().where(runs.c.name > after).order_by(runs.c.name).limit(size)
    found = {row.name: Run(row.name, _decode(row.policy)) for row in tx.execute(query)}
    for name, state, count, last in tx.execute(
        sa.select(jobs.c.run, jobs.c.state, sa.func.count(), sa.func.max(jobs.c.submit_micros))
        .where(jobs.c.run.in_(list(found)), jobs.c.dry_run == sa.false())
        .group_by(jobs.c.run, jobs.c.state)
    ):
        found[name].job_counts[state] = count
        found[name].last_submit_micros = max(last, found[name].last_submit_micros)
    for run, alias, job_id in pointers.of_runs(tx, list(found)):
        found[run].aliases[alias] = job_id or ""
    return list(found.values())


def forgettable(tx: Transaction, limit: int) -> list[str]:
    query = sa.select(tombstones.c.job_id).where(tombstones.c.due <= tx.now)
    return list(tx.execute(query.limit(limit)).scalars())


def forget(tx: Transaction, job_id: str) -> None:
    """Leave nothing of a retired job but its id."""
    tombstone = tombstones.update().where(tombstones.c.job_id == job_id)
    tx.execute(tombstone.values(record=None, due=None))


def _settle(tx: Transaction, run: str) -> None:
    """Apply retention and bring `latest` and `best` up to date."""
    policy = _policy(tx, run)
    if policy.keep_best is not None or policy.keep_last is not None:
        for job in retention.surplus(records.select(tx, *_successes(run)), policy):
            _retire(tx, job)
    ids = sa.select(jobs.c.id).limit(1)
    latest = ids.where(*_successes(run)).order_by(jobs.c.submit_micros.desc(), jobs.c.id.desc())
    best = ids.where(jobs.c.run == run, jobs.c.score.is_not(None)).order_by(
        jobs.c.score, jobs.c.submit_micros, jobs.c.id
    )
    pointers.point(tx, run, LATEST, tx.execute(latest).scalar())
    pointers.point(tx, run, BEST, tx.execute(best).scalar())


def _retire(tx: Transaction, job: Job) -> None:
    _remove(tx, job)
    last = msgspec.structs.replace(
        job, artifacts={}, prefix=None, warnings=(*job.warnings, _RETIRED)
    )
    record = msgspec.msgpack.encode(last)
    due = tx.now + _RETIRED_SECONDS
    tx.execute(tombstones.insert().values(job_id=job.id, record=record, due=due))


def _remove(tx: Transaction, job: Job) -> None:
    if job.holds_snapshot:
        snapshots.give_up(tx, job)
    garbage.discard(tx, job.prefix)
    for column in (parts.c.job_id, job_logs.c.job_id, jobs.c.id):
        tx.execute(column.table.delete().where(column == job.id))
    tx.afterwards(lambda: log.info("job deleted", job_id=job.id, run=job.run))


def _take_alias(tx: Transaction, run: str, alias: str) -> bool:
    holder = records.find(tx, pointers.target(tx, run, alias) or "")
    if holder:
        records.update(tx, holder, aliases=tuple(name for name in holder.aliases if name != alias))
    return holder is not None


def _score(tx: Transaction, successes: list[Job], policy: Policy) -> None:
    rows = [{"job": job.id, "score": policy.score(job.spec.metrics)} for job in successes]
    if rows:
        tx.execute(jobs.update().where(jobs.c.id == sa.bindparam("job")), rows)


def _successes(run: str) -> tuple[sa.ColumnElement[bool], ...]:
    return jobs.c.run == run, jobs.c.state == State.SUCCEEDED.value, jobs.c.dry_run == sa.false()


def _policy(tx: Transaction, run: str) -> Policy:
    encoded = tx.execute(sa.select(runs.c.policy).where(runs.c.name == run)).scalar()
    return _decode(encoded) if encoded else Policy()


def _decode(policy: bytes) -> Policy:
    return msgspec.msgpack.decode(policy, type=Policy)
