"""The latest release's own processes, beside today's."""

import secrets
import sqlite3
from contextlib import closing

import pytest
import torch

from offramp import Client, Exporter, JobState, ServerUnavailable
from offramp.v1 import export_pb2 as pb
from tests.client.cli.test_cli import offramp
from tests.service.stalling import await_running, stalled
from tests.support import eventually, release
from tests.support.protocol import refused, snapshot, tensor_bytes


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return release.installed(tmp_path_factory.mktemp("release"))


def test_old_processes_that_are_left_running_change_nothing(
    released, postgres, tmp_path, start_server, start_worker, connect
):
    storage = tmp_path / "storage"
    env = postgres.new_database() | {"OFFRAMP_STORAGE_URL": storage}
    env["OFFRAMP_WORKER_TIMEOUT_SECONDS"] = 3
    old = connect(start_server("--workers", 0, env=env | released))
    old_worker = start_worker(env=env | released)
    assert old.GetServerInfo().protocol == 0
    contents = [secrets.token_bytes(64) for _ in range(9)]
    with stalled(storage):
        ids = [await_running(old, old.submit("run", snapshot(contents[0])).id)]
        ids += [old.submit("run", snapshot(data)).id for data in contents[1:4]]
        new = connect(start_server("--workers", 0, env=env))
    with refused("UNAVAILABLE", "newer Offramp"):
        old.submit("run")
    ids += [new.submit("run", snapshot(data)).id for data in contents[4:]]
    worker = start_worker(env=env)

    jobs = [new.wait(job_id) for job_id in ids]
    assert [(job.state, job.attempts) for job in jobs] == [
        (pb.JOB_STATE_SUCCEEDED, attempts) for attempts in [2] + [1] * 8
    ]
    assert [tensor_bytes(old.read(job_id)) for job_id in ids] == contents
    assert len(old_worker.events("job started")) == 1
    assert [each.id for each in new.ListWorkers().workers if each.alive] == [worker.id]
    old_worker.stop()
    assert [new.job(job_id) for job_id in ids] == jobs
    eventually(lambda: len(list(storage.glob("runs/run/*/"))) == len(ids))


def test_a_process_ends_once_the_database_is_newer_than_it_is(start_server, connect):
    server = start_server()
    api = connect(server)
    with stalled(server.data_dir / "storage"):
        jobs = await_running(api, api.submit("run").id), api.submit("run").id
        with closing(sqlite3.connect(server.data_dir / "offramp.db")) as database, database:
            database.execute("UPDATE alembic_version SET version_num = '9999'")
    assert server.process.wait(60) == 1
    assert "has version 9999" in server.log
    assert [each["job_id"] for each in server.events("job started")] == [jobs[0]]
    assert not server.events("job succeeded")


def test_a_snapshot_waits_in_the_spool_until_its_server_is_upgraded(released, start_server, caplog):
    server = start_server(env=released)
    where = {"address": server.address, "token": server.token}
    flags = ["--address", server.address, "--token", server.token]
    with Exporter(run="run", **where) as exporter:
        with pytest.raises(ServerUnavailable, match="Upgrade the server"):
            exporter.check(torch.nn.Linear(2, 2), torch.ones(1, 2))
        job = exporter.submit(None, state_dict={"w": torch.ones(2)}, formats=())
    assert job.status().state is JobState.PENDING
    told = (caplog.text, *job.status().warnings, offramp("doctor", *flags, code=1))
    assert ["Upgrade the server" in text for text in told] == [True] * 3
    assert "Upgrade the server" in offramp("flush", *flags, code=1)
    assert not Client(**where).jobs()

    del server.env["PYTHONPATH"]
    server.restart()
    offramp("flush", *flags)
    assert job.wait(60).state is JobState.SUCCEEDED
