import json
import secrets
import sqlite3
from contextlib import closing

import pytest

from offramp.v1 import export_pb2 as pb
from offramp_service.base.errors import Outage
from offramp_service.blobs import garbage, graphs
from offramp_service.db import schema
from offramp_service.db.model import Job, Spec
from tests.service.stalling import prepare
from tests.support import eventually
from tests.support.protocol import digest, refused, snapshot


def stored(server, pattern):
    return [path for path in (server.data_dir / "storage").glob(pattern) if path.is_file()]


def rows(server, table):
    with closing(sqlite3.connect(server.data_dir / "offramp.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("exports", [30, pytest.param(1000, marks=pytest.mark.large)])
def test_storage_stays_bounded_with_keep_last(start_server, connect, exports):
    server = start_server()
    api = connect(server)
    for step in range(exports):
        api.export("run", step=step, policy={"keep_last": 3})
    assert api.steps("run") == list(range(exports))[-3:]
    # The marker, a pointer, two files for each export, and the newest's chunks and receipt.
    eventually(lambda: len(stored(server, "**/*")) == 1 + 1 + 3 * 2 + 3)
    expected = {"workflow_status": 0, "garbage": 0, "chunks": 2, "parts": 3, "job_logs": 3}
    eventually(lambda: {table: rows(server, table) for table in expected} == expected)
    assert not list(server.data_dir.glob("work/*/*"))


def test_collection_spares_what_an_upload_or_a_waiting_job_needs(start_server, connect):
    server = start_server()
    api = connect(server)
    leased, pinned, unneeded = snapshot(), snapshot(), snapshot()
    earlier = [api.export(f"run-{n}", files) for n, files in enumerate((leased, pinned, unneeded))]
    create = prepare(api, "uploading", leased)
    waiting = api.submit("waiting", pinned, shard={"world_size": 2})
    for job in earlier:
        api.DeleteJob(job=job.id)

    eventually(lambda: len(stored(server, "chunks/*/*")) == 3 and not stored(server, "runs/**/*"))
    assert api.missing(unneeded["weights.safetensors"], *pinned.values()) == [
        digest(unneeded["weights.safetensors"])
    ]
    assert api.wait(create()).state == pb.JOB_STATE_SUCCEEDED
    assert api.job(waiting.id).state == pb.JOB_STATE_PENDING


def test_what_nobody_comes_back_for_is_collected(start_server, connect):
    server = start_server("--snapshot-seconds", 2, "--lease-seconds", 5)
    api = connect(server)
    api.put(b"an upload that was given up")
    failed = api.wait(api.submit("run", {"snapshot.json": b"{"}).id)
    succeeded = api.export("run")
    dry = api.submit("run", dry_run=True)
    eventually(lambda: not stored(server, "chunks/*/*") and rows(server, "jobs") == 2)
    with refused("FAILED_PRECONDITION", "no longer kept"):
        api.RetryJob(job=failed.id)
    with refused("NOT_FOUND"):
        api.job(dry.id)
    assert api.read(succeeded.id)


def test_pointer_objects_follow_their_jobs(start_server, connect):
    server = start_server()
    api = connect(server)

    def pointers():
        try:
            found = stored(server, "runs/run/*.json")
            return {path.stem: json.loads(path.read_bytes())["step"] for path in found}
        except FileNotFoundError:
            return None

    for step, loss in enumerate([2, 1, 3]):
        job = api.export("run", step=step, metrics={"loss": loss}, policy={"monitor": "loss"})
        if step == 0:
            api.SetAlias(job=job.id, alias="production")
    eventually(lambda: pointers() == {"production": 0, "best": 1, "latest": 2})
    api.DeleteJob(job="run@best")
    api.DeleteAlias(run="run", alias="production")
    eventually(lambda: pointers() == {"best": 0, "latest": 2})


def sweep(backend):
    backend.janitor.sweep()


def exists(backend, key):
    return (backend.storage.folder / key).exists()


def test_an_object_whose_writer_died_is_removed_and_cannot_be_adopted_late(backend):
    with backend.database.write() as tx:
        garbage.reserve(tx, "chunks/orphan")
    backend.storage.put("chunks/orphan", b"x")
    backend.storage.put("chunks/not-ours", b"x")
    sweep(backend)
    assert exists(backend, "chunks/orphan")

    with backend.database.write() as tx:
        tx.now += 3600
        assert garbage.mark_due(tx, 10) == ["chunks/orphan"]
    with pytest.raises(Outage), backend.database.write() as tx:
        garbage.adopt(tx, "chunks/orphan")
    sweep(backend)
    assert (exists(backend, "chunks/orphan"), exists(backend, "chunks/not-ours")) == (False, True)


def test_a_run_keeps_its_few_newest_graphs_while_it_uses_them(backend, monkeypatch):
    monkeypatch.setattr(graphs, "_PER_RUN", 4)
    job = Job(id="job", spec=Spec("run"), owner="token", submit_micros=0, create_time=0)
    for key in "abcdeb":
        graph = graphs.StoredGraph(key, f"graphs/{secrets.token_hex(4)}/")
        backend.storage.put(f"{graph.prefix}{key}.onnx", b"")
        with backend.database.write() as tx:
            garbage.reserve(tx, graph.prefix)
            graphs.add(tx, job, graph)
    sweep(backend)
    with backend.database.write() as tx:
        assert [graph.key for graph in graphs.offer(tx, job)] == list("bedc")
        assert len(list(backend.storage.folder.glob("graphs/*"))) == 4
        tx.execute(schema.graphs.update().values(due=tx.now))
    sweep(backend)
    assert not list(backend.storage.folder.glob("graphs/*"))
