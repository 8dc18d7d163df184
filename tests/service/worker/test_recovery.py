"""The races between workers that are too narrow to stage with real processes."""

import time

import pytest

from offramp_service.db import records, schema
from offramp_service.db.model import Digest, Job, Result, Spec, State
from offramp_service.jobs import lifecycle, workers
from offramp_service.jobs.pools import Pool
from offramp_service.worker.recovery import Recovery
from tests.support import eventually

JOB = "some-job"

POOL = Pool("3.11", (), {})


def identity(name, timeout=1.0):
    return workers.Identity(name, "host", 1, timeout, {})


@pytest.fixture
def running(backend):
    """A job that the worker `first` has claimed."""
    job = Job(id=JOB, spec=Spec("run"), owner="", submit_micros=0, create_time=0)
    with backend.database.write() as tx:
        records.insert(tx, job)
        return lifecycle.claim(tx, lifecycle.enqueue(tx, job).ticket, "first")


def state(backend):
    with backend.database.read() as tx:
        return records.find(tx, JOB).state


def test_after_a_gap_in_its_own_beats_a_worker_judges_nobody_for_a_while(backend, running):
    second, recovered = Recovery(backend, identity("second"), POOL, set()), []
    backend.database.queue.recover = recovered.extend  # DBOS is not launched here.
    with backend.database.read() as tx:
        workers.beat(tx, identity("first"))
    second.beat()
    time.sleep(1.1)  # As if the database had been down for both.
    second.rescue()
    assert state(backend) is State.RUNNING

    back = time.monotonic()
    eventually(lambda: second.beat() or second.rescue() or state(backend) is State.QUEUED)
    assert time.monotonic() - back > 1
    assert recovered == ["first"]


def test_a_worker_gives_up_a_job_that_none_of_its_threads_has(backend, running):
    tickets = {running.ticket}
    first = Recovery(backend, identity("first", timeout=600), POOL, tickets)
    first.beat()
    for expected in (State.RUNNING, State.RUNNING):
        first.rescue()
        assert state(backend) is expected
    tickets.clear()
    for expected in (State.RUNNING, State.QUEUED):
        first.rescue()
        assert state(backend) is expected


def test_a_job_whose_ticket_was_used_up_gets_a_new_one(backend, running):
    backend.database.queue.withdraw([running.ticket])
    backend.janitor.sweep()
    assert state(backend) is State.QUEUED


def test_a_ticket_starts_one_attempt_however_often_it_is_delivered(backend, running):
    with backend.database.write() as tx:
        assert lifecycle.claim(tx, running.ticket, "second") is None
        assert lifecycle.claim(tx, running.ticket, "first") == running
        lifecycle.enqueue(tx, running)
        assert lifecycle.claim(tx, running.ticket, "first") is None


def test_a_worker_that_never_heard_of_its_own_commit_does_not_discard_the_export(backend, running):
    with backend.database.write() as tx:
        backend.lifecycle.finish(tx, running, Result(artifacts={"file": Digest("0" * 64, 0)}))
        lifecycle.discard_draft(tx, JOB, running.draft)
        assert not tx.execute(schema.garbage.select()).all()


def test_a_job_that_has_ended_is_not_revived_by_a_ticket_that_its_row_still_names(backend, running):
    with backend.database.write() as tx:
        backend.lifecycle.finish(tx, running, Result())
        tx.execute(schema.jobs.update().values(ticket=running.ticket))
        assert lifecycle.claim(tx, running.ticket, "second") is None
    backend.database.queue.withdraw([running.ticket])
    backend.janitor.sweep()
    assert state(backend) is State.SUCCEEDED


def test_a_job_is_not_put_off_for_ever(backend, running):
    job = running
    with backend.database.write() as tx:
        while job.state is State.RUNNING:
            backend.lifecycle.put_off(tx, job, "The disk is full.")
            job = records.find(tx, JOB)
            job = lifecycle.claim(tx, job.ticket or "", "first") or job
    assert (job.error.code, job.attempts) == ("too_many_attempts", 51)
    assert (job.holds_snapshot, job.due) == (True, None)


def test_deaths_count_however_often_the_job_changes_its_ticket(backend, running):
    job = running
    with backend.database.write() as tx:
        while job.state is State.RUNNING:
            backend.lifecycle.lose_attempt(tx, job, "It died.", is_recovered=True)
            if (job := records.find(tx, JOB)).state is State.QUEUED:
                job = lifecycle.claim(tx, lifecycle.enqueue(tx, job).ticket, "first")
    assert (job.error.code, job.attempts) == ("worker_lost", 6)
