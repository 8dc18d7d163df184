"""A worker assembles a snapshot while it is uploaded. That must never change what is published."""

import secrets
from functools import partial
from unittest import mock

import pytest

from offramp.v1 import export_pb2 as pb
from offramp_service.blobs import announcements
from offramp_service.db import schema
from offramp_service.db.signals import QUEUED, queued_for
from offramp_service.worker import head_start
from tests.support import eventually
from tests.support.protocol import digest, shard, snapshot, tensor_bytes

CHUNK = 1000
JOB = "announced"


def cut(files):
    return {n: [d[at : at + CHUNK] for at in range(0, len(d), CHUNK)] for n, d in files.items()}


def listed(files):
    return [pb.File(name=name, chunks=map(digest, chunks)) for name, chunks in cut(files).items()]


def all_but_the_last(files):
    return [chunk for chunks in cut(files).values() for chunk in chunks][:-1]


def assembled(data_dir):
    return list(data_dir.glob("work/*/*/weights.safetensors"))


@pytest.fixture
def begin(api, either_server, run_name):
    """Upload all but a part's last chunk, and wait until the worker has got that far."""
    job_id = secrets.token_hex(8)
    create = partial(api.CreateJob, job_id=job_id, spec={"run": run_name})

    def upload(files, **fields):
        assert create(files=listed(files), **fields).missing
        for chunk in all_but_the_last(files):
            api.put(chunk)
        eventually(lambda: assembled(either_server.data_dir))

    def end(files, **fields):
        return create(files=api.upload(files, CHUNK), **fields)

    def had_head_start():
        return job_id in [each["job_id"] for each in either_server.events("job has a head start")]

    yield upload, end, had_head_start
    eventually(lambda: not assembled(either_server.data_dir))


def test_a_snapshot_is_assembled_before_its_job_exists(api, begin):
    (upload, end, had_head_start), data = begin, secrets.token_bytes(20 * CHUNK)
    upload(snapshot(data))
    job = api.wait(end(snapshot(data)).job.id)
    assert tensor_bytes(api.read(job.id)) == data
    assert had_head_start()


def test_so_is_a_sharded_one_of_which_some_parts_have_arrived(api, begin):
    (upload, end, had_head_start), data = begin, secrets.token_bytes(20 * CHUNK)
    ranks = [{"rank": rank, "world_size": 2} for rank in range(2)]
    end(shard(data, 0, 2), shard=ranks[0])
    upload(shard(data, 1, 2), shard=ranks[1])
    job = api.wait(end(shard(data, 1, 2), shard=ranks[1]).job.id)
    assert tensor_bytes(api.read(job.id)) == data
    assert had_head_start()


def test_a_job_that_comes_with_other_bytes_than_were_announced_publishes_those(api, begin):
    (upload, end, had_head_start), data = begin, secrets.token_bytes(20 * CHUNK)
    upload(snapshot(data))
    api.upload(snapshot(data), CHUNK)
    other = data[:-1] + bytes([data[-1] ^ 1])
    job = api.wait(end(snapshot(other)).job.id)
    assert tensor_bytes(api.read(job.id)) == other
    assert not had_head_start()


@pytest.fixture
def announced(service):
    """In this process: the files of a job on which the worker has begun."""
    files = snapshot(secrets.token_bytes(20 * CHUNK))
    assert service.call("CreateJob", job_id=JOB, spec={"run": "run"}, files=listed(files)).missing
    for chunk in all_but_the_last(files):
        service.put(chunk)
    service.head_starts.tend("worker", may_begin=True)
    eventually(lambda: assembled(service.settings.data_dir))
    yield files
    service.head_starts.drop()


def complete(service, files):
    service.put(cut(files)["weights.safetensors"][-1])
    return service.call("CreateJob", job_id=JOB, spec={"run": "run"}, files=listed(files)).job


def test_an_upload_that_stalls_frees_the_disk_and_may_still_end(service, announced, monkeypatch):
    monkeypatch.setattr(head_start, "PATIENCE_SECONDS", 0)
    service.head_starts.tend("worker", may_begin=True)
    eventually(lambda: not assembled(service.settings.data_dir))
    complete(service, announced)
    service.work()
    (published,) = service.storage.glob("runs/run/*/weights.safetensors")
    assert tensor_bytes(published.read_bytes()) == tensor_bytes(announced["weights.safetensors"])


def test_a_chunk_that_is_damaged_meanwhile_fails_the_job_by_name(service, announced):
    storage = service.backend.storage
    put = storage.put
    with mock.patch.object(storage, "put", lambda key, data: put(key, data[::-1])):
        service.put(cut(announced)["weights.safetensors"][-1])
    complete(service, announced)
    service.work()
    assert service.job(JOB).error.code == "damaged_storage"


def test_only_the_worker_that_has_begun_is_woken_for_the_job(service, announced):
    signals, woken = service.backend.database.signals, []
    with (
        signals.listening(QUEUED, partial(woken.append, "all")),
        signals.listening(queued_for("worker"), partial(woken.append, "worker")),
    ):
        complete(service, announced)
    assert woken == ["worker"]


def test_an_announcement_is_taken_by_one_worker_and_forgotten_in_the_end(service, announced):
    with service.backend.database.write() as tx:
        assert (announcements.unattended(tx), announcements.fetcher(tx, JOB)) == (None, "worker")
        tx.execute(schema.announcements.update().values(due=0))
    service.sweep()
    with service.backend.database.read() as tx:
        assert announcements.fetcher(tx, JOB) is None
