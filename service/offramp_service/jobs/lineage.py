"""What a run's earlier jobs have shown of a model whose snapshot brings no proof of its own."""

from __future__ import annotations

from typing import NamedTuple

from offramp.snapshot.format.description import Lineage
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Job, State

_REFUTING = ("trainer_mismatch", "unexpected_outputs")
_INHERITED = " That was found in job "
_MOST_HEIRS = 100


class Inherited(NamedTuple):
    proved_by: str = ""
    refuted: str = ""
    awaited: Job | None = None
    """The witness, if it has yet to end."""


def inherited(tx: Transaction, job: Job, lineage: Lineage | None) -> Inherited:
    """The newest comparison with the trainer counts."""
    if lineage is None or not lineage.witness:
        return Inherited()
    for job_id in (*reversed(lineage.since), lineage.witness):
        earlier = records.find(tx, job_id) or records.in_history(tx, job_id)
        if earlier is None or earlier.run != job.run or earlier.id == job.id:
            continue
        if earlier.error and earlier.error.code in _REFUTING:
            text = earlier.error.message.partition(_INHERITED)[0]
            return Inherited(refuted=f"{text}{_INHERITED}{job_id}, with this code and settings.")
        if earlier.proved_by == job_id:
            return Inherited(proved_by=job_id)
        is_older = earlier.submit_micros <= job.submit_micros
        if job_id == lineage.witness and is_older and not earlier.state.is_final:
            return Inherited(awaited=earlier)
    if lineage.is_confirmed:
        return Inherited(proved_by=lineage.witness)
    # A restored database misses the proof of a job that was removed after the backup. The jobs
    # that relied on it are adopted, and still name it.
    named = {lineage.witness, *lineage.since}
    heirs = records.page(tx, job.run, [State.SUCCEEDED], True, None, _MOST_HEIRS)
    return Inherited(proved_by=next((j.proved_by for j in heirs if j.proved_by in named), ""))
