"""An alias and its history. That lies in the alias's own pointer, and so outlives the database."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from offramp_service.base.errors import NotFound, WrongState
from offramp_service.db import events, records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Decision, Job, Move, State
from offramp_service.runs import marks, pointers

_MOST_MOVES = 100


def history(tx: Transaction, run: str, alias: str) -> list[Move]:
    """Oldest first. An alias from before histories were kept begins with its last two holders."""
    if stored := pointers.history(tx, run, alias):
        return msgspec.json.decode(stored, type=list[Move])
    names = marks.previous_name(alias), alias
    holders = (records.find(tx, pointers.target(tx, run, name) or "") for name in names)
    return [Move(job.id, job.spec.step) for job in holders if job]


def holders(moves: Sequence[Move]) -> list[Move]:
    """The moves that no rollback has undone. The last is the present holder's."""
    found: list[Move] = []
    for move in moves:
        found = [*found[:-2], move] if move.kind == "rollback" else [*found, move]
    return found


def give(tx: Transaction, job: Job, alias: str, by: str, reason: str) -> Job:
    if job.state is not State.SUCCEEDED or job.spec.dry_run:
        what = "a dry run" if job.spec.dry_run else job.state.name
        raise WrongState(f"Job {job.id} is {what}. Only a successful export can have an alias.")
    if alias not in job.aliases:
        _add(tx, job.run, alias, Move(job.id, job.spec.step, tx.now, "set", by, reason))
    return records.resolve(tx, job.id)


def apply(tx: Transaction, job: Job, decision: Decision) -> None:
    if decision.moved:
        move = Move(job.id, job.spec.step, tx.now, "promotion", "its rule", decision.reason)
        _add(tx, job.run, decision.alias, move)
    else:  # Without an `alias`, which a listener would take for a move to this job.
        change = events.Change("promotion.declined", job, reason=decision.reason)
        events.record(tx, job.run, change)


def roll_back(tx: Transaction, run: str, alias: str, seen: str, by: str, reason: str) -> Job:
    """`seen` is the holder that the caller means, so that a repeated request takes one step."""
    holder, moves = records.resolve(tx, f"{run}@{alias}"), history(tx, run, alias)
    if seen not in ("", holder.id):
        if len(moves) > 1 and (moves[-2].job_id, moves[-1].kind) == (seen, "rollback"):
            return holder
        raise WrongState(f"{run}@{alias} has meanwhile moved to job {holder.id}. Look at it again.")
    if len(standing := holders(moves)) < 2:
        raise WrongState(f"{run}@{alias} has had no holder before job {holder.id}.")
    if (job := records.find(tx, standing[-2].job_id)) is None:
        raise WrongState(
            f"Job {standing[-2].job_id} had {run}@{alias} before, and is gone. Give the alias to "
            "another job with `offramp alias`."
        )
    _add(tx, run, alias, Move(job.id, job.spec.step, tx.now, "rollback", by, reason))
    return records.resolve(tx, job.id)


def delete(tx: Transaction, run: str, alias: str) -> None:
    if pointers.target(tx, run, alias) is None:
        raise NotFound(f"The run {run!r} has no alias {alias!r}.")
    for name in (alias, marks.previous_name(alias)):
        marks.move(tx, run, name, None)


def _add(tx: Transaction, run: str, alias: str, move: Move) -> None:
    moves = [*history(tx, run, alias), move][-_MOST_MOVES:]
    behind = [records.find(tx, each.job_id) for each in holders(moves)[-2:-1]]
    marks.move(tx, run, marks.previous_name(alias), next((j.id for j in behind if j), None))
    marks.move(tx, run, alias, move.job_id, move.reason)
    pointers.keep_history(tx, run, alias, msgspec.json.encode(moves))
