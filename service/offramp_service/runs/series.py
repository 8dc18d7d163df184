"""Series: the jobs of a run among which retention chooses.

A series has one policy, and holds one launch with those that resumed it. So neither a changed
policy nor a launch that starts over can remove what came before, however far it gets later.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import msgspec
import sqlalchemy as sa

from offramp_service.db import records, schema
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, Policy
from offramp_service.db.schema import jobs
from offramp_service.runs import order


class Series(msgspec.Struct, frozen=True, omit_defaults=True):
    """A stored record: only add fields."""

    id: str
    run: str
    policy: Policy
    first_micros: int
    last_micros: int
    first_step: int | None = None
    last_step: int | None = None
    """That of its newest job."""
    warned_launch: str | None = None
    """The launch that was last told of a backlog."""


def find(tx: Transaction, series_id: str | None) -> Series | None:
    return next(iter(_select(tx, schema.series.c.id == series_id)), None)


def of_run(tx: Transaction, run: str) -> list[Series]:
    """The one with the newest job comes first."""
    return sorted(_select(tx, schema.series.c.run == run), key=lambda each: -each.last_micros)


def continued_by(tx: Transaction, job: Job) -> Series | None:
    """The series that a new job belongs to, unless it begins one."""
    policy = job.spec.policy
    if job.spec.launch.id:
        for sibling in filter(None, order.neighbours(tx, job.id, job.spec)):
            if sibling.spec.policy == policy and (found := find(tx, sibling.series)):
                return found
        if found := find(tx, new_id(job)):
            return found
    else:
        # The client does not say which launch this is, so only the steps can tell.
        earlier = records.listed(job.run), jobs.c.submit_micros < job.submit_micros
        previous = records.first(tx, *earlier, order=records.NEWEST_FIRST)
        if previous and previous.spec.policy == policy and (found := find(tx, previous.series)):
            fell = _is_less(job.spec.step, previous.spec.step)
            return None if fell and not _is_less(found.first_step, job.spec.step) else found
    candidates = [each for each in of_run(tx, job.run) if each.policy == policy]
    return resumed(candidates, job.first_step, job.submit_micros)


def resumed(newest_first: Sequence[Series], step: int | None, micros: int) -> Series | None:
    """Which of these a launch carries on, if it begins with this step at this time."""

    def fits(series: Series) -> bool:
        if step is None or series.first_step is None:
            return False
        if micros < series.first_micros:  # It waited in a spool, and the series resumed it.
            return step < series.first_step
        # In the first quarter, it more likely starts over and saves at other steps.
        reached = series.first_step if series.last_step is None else series.last_step
        return 4 * (step - series.first_step) > max(0, reached - series.first_step)

    fitting = [series for series in newest_first if fits(series)]
    if fitting and _is_far_past(fitting[0], step):
        # The newest was a short trial, between a long training and its resumption.
        passed = (series for series in fitting if _is_less(series.last_step, step))
        return max(passed, key=lambda series: series.last_step or 0)
    return next(iter(fitting), None)


def new_id(job: Job) -> str:
    founder = job.run, job.spec.policy, job.spec.launch.id or job.id
    return hashlib.sha256(msgspec.msgpack.encode(founder)).hexdigest()[:24]


def extend(tx: Transaction, series_id: str, job: Job) -> Series:
    """Count the job among those of the series, which is created if need be."""
    micros = job.submit_micros
    series = find(tx, series_id) or Series(series_id, job.run, job.spec.policy, micros, micros)
    steps = [step for step in (series.first_step, job.first_step) if step is not None]
    return store(
        tx,
        series,
        first_micros=min(series.first_micros, micros),
        last_micros=max(series.last_micros, micros),
        first_step=min(steps, default=None),
        last_step=job.spec.step if micros >= series.last_micros else series.last_step,
    )


def store(tx: Transaction, series: Series, **changes: object) -> Series:
    series = msgspec.structs.replace(series, **changes)
    record = msgspec.msgpack.encode(series)
    tx.upsert(schema.series, {"id": series.id, "run": series.run, "record": record})
    return series


def _is_far_past(series: Series, step: int | None) -> bool:
    if step is None or series.first_step is None or series.last_step is None:
        return False
    return step - series.last_step > series.last_step - series.first_step


def _is_less(step: int | None, other: int | None) -> bool:
    return step is not None and other is not None and step < other


def _select(tx: Transaction, condition: sa.ColumnElement[bool]) -> list[Series]:
    found = tx.execute(sa.select(schema.series.c.record).where(condition)).scalars()
    return [msgspec.msgpack.decode(record, type=Series) for record in found]
