"""Reading and writing a job's row."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sa

from offramp_export.manifest import Scores
from offramp_service.base.errors import NotFound
from offramp_service.db.database import Transaction
from offramp_service.db.model import BEST, LATEST, Job, Launch, State
from offramp_service.db.schema import job_logs, jobs, pointers, tombstones

_decode = msgspec.msgpack.Decoder(Job).decode
_BY_ID = sa.select(jobs.c.record).where(jobs.c.id == sa.bindparam("id"))
_BY_POINTER = (
    sa.select(jobs.c.record)
    .join(pointers, pointers.c.job_id == jobs.c.id)
    .where(pointers.c.run == sa.bindparam("run"), pointers.c.name == sa.bindparam("name"))
)

RunFilter = Callable[[sa.ColumnElement[str]], sa.ColumnElement[bool]]
"""Makes a condition of a column that names a run."""
Position = tuple[int, str]
"""A job's place in the order of submission."""

OLDEST_FIRST = (jobs.c.submit_micros, jobs.c.id)
NEWEST_FIRST = (jobs.c.submit_micros.desc(), jobs.c.id.desc())
_REMOVALS = {
    "retention": "The run's keep_best and keep_last have since removed this job and its files.",
    "missing": "This job's files were not in the storage when that was last indexed.",
}


class Removed(NotFound):
    """The job is only part of its run's history. `job` says how it ended."""

    def __init__(self, job: Job) -> None:
        super().__init__(
            f"Job {job.id} succeeded, and was then removed under the keep_best and keep_last of "
            f"the run {job.run!r}. Pin a job or give it an alias to keep it."
            if job.removal == "retention"
            else f"Job {job.id} is gone: its files were no longer in the storage."
        )
        self.job = job


def warnings(job: Job) -> tuple[str, ...]:
    """All that a user is to be told."""
    found = [*job.notices, *job.warnings]
    if job.kept_until and job.spec.policy.removes:
        until = datetime.fromtimestamp(job.kept_until, UTC)
        found.append(
            f"This job has lost its pin or its alias, and stays until {until:%Y-%m-%d %H:%M} UTC. "
            "Then the run's keep_best and keep_last may remove it."
        )
    return (*found, *([_REMOVALS[job.removal]] if job.removal else []))


def find(tx: Transaction, job_id: str) -> Job | None:
    record = tx.execute(_BY_ID, {"id": job_id}).scalar()
    return None if record is None else _decode(record)


def is_gone(tx: Transaction, job_id: str) -> bool:
    """Whether there was such a job, and it was deleted or removed."""
    return bool(tx.execute(sa.select(sa.exists().where(tombstones.c.job_id == job_id))).scalar())


def in_history(tx: Transaction, job_id: str) -> Job | None:
    query = sa.select(tombstones.c.record).where(tombstones.c.job_id == job_id)
    record = tx.execute(query).scalar()
    return None if record is None else _decode(record)


def position(job: Job) -> Position:
    return job.submit_micros, job.id


def resolve(tx: Transaction, reference: str) -> Job:
    """The job named by an id or by `RUN@NAME`."""
    run, at, name = reference.partition("@")
    if not at:
        if job := find(tx, reference):
            return job
        if removed := in_history(tx, reference):
            raise Removed(removed)
        deleted = is_gone(tx, reference)
        raise NotFound(f"Job {reference} was deleted." if deleted else f"There is no job {run}.")
    if record := tx.execute(_BY_POINTER, {"run": run, "name": name}).scalar():
        return _decode(record)
    lacking = {
        LATEST: "no successful job",
        BEST: "no best job. That takes a `monitor`, and a successful job with that metric",
    }
    raise NotFound(f"The run {run!r} has {lacking.get(name, f'no alias {name!r}')}.")


def select(
    tx: Transaction,
    *conditions: sa.ColumnElement[bool],
    order: Sequence[sa.ColumnElement[Any]] = (),
    limit: int | None = None,
) -> list[Job]:
    query = sa.select(jobs.c.record).where(*conditions).order_by(*order).limit(limit)
    return [_decode(record) for record in tx.execute(query).scalars()]


def first(
    tx: Transaction,
    *conditions: sa.ColumnElement[bool],
    order: Sequence[sa.ColumnElement[Any]] = (),
) -> Job | None:
    return next(iter(select(tx, *conditions, order=order, limit=1)), None)


def listed(run: str, state: State | None = None) -> sa.ColumnElement[bool]:
    """The condition for a run's jobs, without dry runs."""
    condition = (jobs.c.run == run) & (jobs.c.dry_run == sa.false())
    return condition if state is None else condition & (jobs.c.state == state.value)


def count_successes(tx: Transaction, run: str) -> int:
    """With those that have been removed since."""
    count = sa.select(sa.func.count())
    queries = count.where(listed(run, State.SUCCEEDED)), count.where(tombstones.c.run == run)
    return sum(tx.execute(query).scalar_one() for query in queries)


def page(
    tx: Transaction,
    run: str,
    states: Collection[State],
    newest_first: bool,
    after: Position | None,
    size: int,
    *,
    with_history: bool = False,
    among: RunFilter = lambda _: sa.true(),
) -> list[Job]:
    def read(key: sa.Column[str], *conditions: sa.ColumnElement[bool]) -> list[Job]:
        columns = key.table.c
        order = (columns.submit_micros, key)
        query = sa.select(columns.record).where(*conditions, among(columns.run))
        if run:
            query = query.where(columns.run == run)
        if after:
            place = sa.tuple_(*order)
            query = query.where(place < after if newest_first else place > after)
        query = query.order_by(*(column.desc() if newest_first else column for column in order))
        return [_decode(record) for record in tx.execute(query.limit(size)).scalars()]

    in_states = jobs.c.state.in_([state.value for state in states]) if states else sa.true()
    found = read(jobs.c.id, jobs.c.dry_run == sa.false(), in_states)
    if with_history and (not states or State.SUCCEEDED in states):
        # A job that was removed between the two reads is in both.
        found += read(tombstones.c.job_id, tombstones.c.record.is_not(None))
        found = sorted({job.id: job for job in found}.values(), key=position, reverse=newest_first)
    return found[:size]


def unfinished(tx: Transaction, among: RunFilter) -> list[str]:
    states = jobs.c.state.in_([state.value for state in State if not state.is_final])
    query = sa.select(jobs.c.id).where(states, jobs.c.dry_run == sa.false(), among(jobs.c.run))
    return list(tx.execute(query.order_by(*OLDEST_FIRST)).scalars())


class _LoggedSpec(msgspec.Struct, gc=False):
    name: str = ""
    step: int | None = None
    metrics: dict[str, float] = {}
    launch: Launch = Launch()


class Logged(msgspec.Struct, gc=False):
    """The part of a job's record that a curve or a search needs, which is far quicker to read."""

    id: str
    submit_micros: int
    spec: _LoggedSpec
    state: State = State.PENDING
    diverged: bool = False
    scores: Scores = {}
    removed: str | None = msgspec.field(default=None, name="removal")

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def launch(self) -> str:
        return self.spec.launch.id

    @property
    def values(self) -> dict[str, float]:
        """Its metrics, and its scores as `FORMAT/NAME`."""
        scores = self.scores.items()
        return {f"{f}/{n}": float(v) for f, own in scores for n, v in own.items()} | self.metrics

    @property
    def step(self) -> int | None:
        return self.spec.step

    @property
    def metrics(self) -> dict[str, float]:
        return self.spec.metrics


def logged(tx: Transaction, run: str) -> list[Logged]:
    """All of a run's jobs in order, with those that retention removed."""
    query = sa.union_all(
        sa.select(jobs.c.record).where(listed(run)),
        sa.select(tombstones.c.record).where(tombstones.c.run == run),
    )
    found = map(msgspec.msgpack.Decoder(Logged).decode, tx.execute(query).scalars().all())
    return sorted(found, key=lambda job: (job.submit_micros, job.id))


def row(job: Job) -> dict[str, Any]:
    return {
        "id": job.id,
        "run": job.run,
        "state": job.state.value,
        "dry_run": job.spec.dry_run,
        "submit_micros": job.submit_micros,
        "queue_time": job.queue_time,
        "due": job.due,
        "launch": job.spec.launch.id,
        "clock_micros": None if job.spec.dry_run else job.spec.submit_micros,
        "series": job.series,
        "loss": job.spec.policy.score(job.spec.metrics),
        "ticket": job.ticket,
        "pool": job.worker_pool if job.state is State.RUNNING else job.pool,
        "owner": job.owner,
        "turn": job.turn if job.state is State.QUEUED else None,
        "diverged": job.diverged,
        "kept_until": job.kept_until,
        "record": msgspec.msgpack.encode(job),
    }


def insert(tx: Transaction, job: Job) -> None:
    tx.execute(jobs.insert(), row(job))


def update(tx: Transaction, job: Job, **changes: Any) -> Job:
    """Store the job with the changes, and return it so."""
    job = msgspec.structs.replace(job, **changes)
    values = row(job)
    tx.execute(jobs.update().where(jobs.c.id == values.pop("id")), values)
    return job


def read_log(tx: Transaction, job_id: str) -> str:
    text = tx.execute(sa.select(job_logs.c.text).where(job_logs.c.job_id == job_id)).scalar()
    return bytes(text or b"").decode()


def write_log(tx: Transaction, job_id: str, text: str) -> None:
    tx.upsert(job_logs, {"job_id": job_id, "text": text.encode(errors="replace")})


def backlog(tx: Transaction) -> tuple[dict[State, int], float]:
    """How many jobs are in each state that is not final, and the longest wait in the queue."""
    counts = {state: 0 for state in State if not state.is_final}
    waited = 0.0
    for state, count, since in tx.execute(
        sa.select(jobs.c.state, sa.func.count(), sa.func.min(jobs.c.queue_time))
        .where(jobs.c.state.in_([state.value for state in counts]))
        .group_by(jobs.c.state)
    ).all():
        counts[State(state)] = count
        if state == State.QUEUED:
            waited = max(0.0, tx.now - since)
    return counts, waited
