"""Runs as ListRuns shows them."""

from __future__ import annotations

from dataclasses import dataclass, field

import sqlalchemy as sa

from offramp_service.db.database import Transaction
from offramp_service.db.model import Policy
from offramp_service.db.records import RunFilter
from offramp_service.db.schema import jobs, runs
from offramp_service.runs import pointers, ranking


@dataclass
class Run:
    name: str
    policy: Policy
    last_submit_micros: int = 0
    job_counts: dict[str, int] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)


def names(tx: Transaction, text: str, among: RunFilter, *, by_name: bool) -> list[str]:
    """Those with the text in them, by name or else with the latest submission first."""
    last = sa.select(sa.func.max(jobs.c.submit_micros)).where(jobs.c.run == runs.c.name)
    order = [] if by_name else [last.scalar_subquery().desc().nulls_last()]
    query = sa.select(runs.c.name).where(runs.c.name.icontains(text, autoescape=True))
    return list(tx.execute(query.where(among(runs.c.name)).order_by(*order, runs.c.name)).scalars())


def page(tx: Transaction, after: str, size: int, among: RunFilter) -> list[Run]:
    query = (
        runs.select()
        .where(runs.c.name > after, among(runs.c.name))
        .order_by(runs.c.name)
        .limit(size)
    )
    found = {row.name: Run(row.name, ranking.decode(row.policy)) for row in tx.execute(query)}
    for name, state, count, last in tx.execute(
        sa.select(jobs.c.run, jobs.c.state, sa.func.count(), sa.func.max(jobs.c.submit_micros))
        .where(jobs.c.run.in_(list(found)), jobs.c.dry_run == sa.false())
        .group_by(jobs.c.run, jobs.c.state)
    ):
        found[name].job_counts[state] = count
        found[name].last_submit_micros = max(last, found[name].last_submit_micros)
    for pointer in pointers.of_runs(tx, list(found)):
        if pointer.is_public:
            found[pointer.run].aliases[pointer.name] = pointer.job_id or ""
    return list(found.values())
