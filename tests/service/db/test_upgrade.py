"""What the first release stored, under today's retention and reindexing."""

import sqlite3
import tarfile
import time
from contextlib import closing

import pytest
from msgspec import msgpack

from tests.project.stored import make
from tests.service.inprocess import Service


@pytest.fixture
def released(tmp_path):
    """Its run `stored` has a job that succeeded, one that was cancelled and one that is queued."""
    with tarfile.open(make.HERE / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    service = Service(tmp_path, run="stored")
    yield service
    service.stop()


def change_the_success(service, change):
    with closing(sqlite3.connect(service.settings.data_dir / "offramp.db")) as database, database:
        (record,) = database.execute("SELECT record FROM jobs WHERE state = 'succeeded'").fetchone()
        job = msgpack.decode(record)
        change(database, job)
        values = msgpack.encode(job), job["submit_micros"], job["id"]
        database.execute("UPDATE jobs SET record = ?, submit_micros = ? WHERE id = ?", values)
    return job["id"]


def test_its_jobs_form_a_series_that_a_resumed_launch_continues(released):
    released.start()
    policy = {"monitor": "loss"}
    resumed = released.submit(3, policy=policy, launch={"id": "resumed", "first_step": 3})
    again = released.submit(0, policy=policy, launch={"id": "again", "first_step": 0})
    assert not resumed.warnings
    assert "starts again" in again.warnings[0]


def test_a_job_from_the_future_is_put_back_and_its_pin_reaches_the_storage(released):
    ahead = int((time.time() + 86_400) * 1e6)
    job_id = change_the_success(released, lambda _, j: j.update(submit_micros=ahead, pinned=True))
    released.start()
    assert [job.spec.step for job in released.jobs()] == [0, 1, 2]
    released.sweep()
    released.lose_database()
    assert released.job(job_id).pinned


def test_a_job_that_its_retention_had_removed_joins_the_history(released):
    def add_a_tombstone(database, job):
        record = msgpack.encode(job | {"id": "removed-job", "warnings": ["It was removed."]})
        database.execute("INSERT INTO tombstones VALUES ('removed-job', ?, 0)", [record])

    change_the_success(released, add_a_tombstone)
    released.start()
    (removed,) = (job for job in released.jobs(include_removed=True) if job.removed)
    assert (removed.spec.step, len(removed.warnings)) == (0, 1)


def test_its_exports_are_adopted_by_a_new_database(released):
    released.lose_database()
    released.sweep()
    (job,) = released.jobs()
    assert {each.name for each in job.artifacts} >= {"model.onnx", "weights.safetensors"}
    released.launch([7], 1, monitor="loss", keep_last=1)
    assert released.pointer("best").id == released.pointer("production").id == job.id
