"""A database that was restored from a backup, or lost."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from offramp.snapshot.format.description import Lineage
from offramp.v1 import export_pb2 as pb
from offramp_service.base.errors import Outage
from offramp_service.db import records, schema
from offramp_service.jobs import lifecycle
from offramp_service.jobs.lineage import inherited
from offramp_service.jobs.reindex.procedure import Lag, Overtaken, Reindexing
from offramp_service.worker.claim import Halted
from tests.service.inprocess import BROKEN, RUN
from tests.service.stalling import unplugged
from tests.support.protocol import digest, shard, snapshot, tensor_bytes

stopped_or_running = pytest.mark.parametrize("serves", [True, False], ids=["stopped", "running"])


def files(service):
    """Each file of an export, with what would show that it was written again."""
    paths = service.storage.glob("runs/*/step-*/*")
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


@stopped_or_running
def test_jobs_that_ended_since_the_backup_are_adopted_with_their_marks(service, serves):
    jobs = [service.submit(step, step, policy={"monitor": "loss"}) for step in range(3)]
    claim, running = service.claim()
    service.back_up()
    claim._database = service.backend.database
    result = service.attempt(claim, running)
    with service.backend.database.write() as tx:
        service.backend.lifecycle.finish(tx, running, result)
    jobs.append(service.export(3, 3, policy={"monitor": "loss"}))
    service.call("SetAlias", job=jobs[1].id, alias="production")
    service.call("PinJob", job=jobs[3].id, pinned=True)
    before, listed = files(service), service.jobs()

    service.restore(serves=serves)
    if not serves:  # As the recovery of a dead worker would, which discards its draft.
        with service.backend.database.write() as tx:
            lifecycle.enqueue(tx, running)
    service.sweep()

    assert (service.work(), files(service)) == ([], before)
    for field in ("spec", "state", "artifacts", "order_time", "pinned", "aliases"):
        assert [getattr(j, field) for j in service.jobs()] == [getattr(j, field) for j in listed]
    pointers = [service.pointer(name).id for name in ("best", "production", "latest")]
    assert pointers == [jobs[0].id, jobs[1].id, jobs[3].id]


@pytest.mark.parametrize("accident", ["stopped", "running", "lost"])
def test_jobs_that_were_only_acknowledged_are_found_again_in_their_order(service, accident):
    service.launch([1])
    service.back_up()
    contents = [bytes([step]) * 9 for step in range(1, 4)]
    launch = {"id": "later", "first_step": 1}
    jobs = [service.submit(data[0], files=snapshot(data), launch=launch) for data in contents]
    if accident == "lost":
        service.lose_database()
    else:
        service.restore(serves=accident == "stopped")
    service.sweep()
    service.work()
    found = service.jobs()[1:]
    assert [(job.id, job.spec) for job in found] == [(job.id, job.spec) for job in jobs]
    weights = (Path(job.location, "weights.safetensors").read_bytes() for job in found)
    assert list(map(tensor_bytes, weights)) == contents
    service.sweep()
    assert len(list(service.storage.glob("receipts/*"))) == 1  # That of the last snapshot.


def test_the_shards_of_a_job_are_joined_across_a_restore(service):
    def send(rank):
        files = shard(b"abcdef", rank, 3)
        for data in files.values():
            service.put(data)
        named = [pb.File(name=name, chunks=[digest(data)]) for name, data in files.items()]
        part = {"rank": rank, "world_size": 3}
        service.call("CreateJob", job_id="sharded-job", spec={"run": RUN}, files=named, shard=part)

    send(1)
    service.back_up()
    send(0)
    service.restore()
    send(2)
    service.work()
    weights = Path(service.job("sharded-job").location, "weights.safetensors")
    assert tensor_bytes(weights.read_bytes()) == b"abcdef"


def test_a_job_that_was_deleted_is_not_found_again(service):
    service.back_up()
    job = service.submit(0)
    for method in ("CancelJob", "DeleteJob"):
        service.call(method, job=job.id)
    service.sweep()
    service.restore()
    assert not service.jobs()


def test_a_job_is_not_acknowledged_while_its_receipt_cannot_be_stored(service):
    (service.storage / "receipts").touch()
    with pytest.raises(Outage):
        service.submit(0)


def test_an_adopted_job_still_proves_those_that_rely_on_it(service):
    job = service.submit(0)
    service.back_up()
    service.work()
    manifest = Path(service.job(job.id).location, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"proved_by": job.id}))
    service.restore()
    with service.backend.database.read() as tx:
        assert records.find(tx, job.id).proved_by == job.id


def test_a_witness_that_came_and_went_after_the_backup_is_known_by_the_jobs_it_proved(service):
    service.back_up()
    witness, heir = (service.export(step, policy={"keep_last": 1}) for step in range(2))
    waiting = service.submit(2)
    service.sweep()
    manifest = Path(service.job(heir.id).location, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | {"proved_by": witness.id}))
    service.restore()
    with service.backend.database.read() as tx:
        assert not records.is_gone(tx, witness.id)
        job = records.find(tx, waiting.id)
        assert inherited(tx, job, Lineage(witness.id)).proved_by == witness.id
        assert not inherited(tx, job, Lineage("another")).proved_by


def test_a_worker_does_not_write_over_an_export_that_its_database_has_missed(service):
    service.submit(0)
    service.back_up()
    service.work()
    before = files(service)
    service.restore(serves=False)
    with pytest.raises(Halted):
        service.attempt(*service.claim())
    service.sweep()
    assert (files(service), service.steps()) == (before, [0])


def test_an_attempt_from_before_a_restore_shares_no_folder_with_one_after(service):
    service.submit(0)
    service.back_up()
    claim, old = service.claim()
    service.backend.guard.change(claim.held)
    service.restore()
    _, new = service.claim()
    assert new.draft != old.draft
    with service.backend.database.read() as tx:
        assert claim.held(tx) is None


@stopped_or_running
def test_retention_spares_what_was_protected_since_the_backup(service, serves):
    pinned, aliased = service.launch([1, 1], keep_last=2)
    service.back_up()
    service.call("PinJob", job=pinned.id, pinned=True)
    service.call("SetAlias", job=aliased.id, alias="production")
    service.restore(serves=serves)
    service.launch([1, 1, 1], 2, keep_last=2)
    assert service.steps() == [0, 1, 3, 4]


def test_a_pin_that_was_set_in_the_queue_is_stored_with_the_files(service):
    job = service.submit(0)
    service.call("PinJob", job=job.id, pinned=True)
    service.work()
    assert service.pointer(f"pins/{job.id}").pinned
    assert set(service.call("ListRuns").runs[0].aliases) == {"latest"}


def test_an_alias_that_moved_since_the_backup_stays_moved(service):
    old, new = service.launch([1, 1])
    service.call("SetAlias", job=old.id, alias="production")
    service.back_up()
    service.call("SetAlias", job=new.id, alias="production")
    service.restore()
    service.sweep()
    assert (service.pointer("production").id, service.job(old.id).aliases) == (new.id, [])


def test_an_export_that_was_deleted_since_the_backup_displaces_no_other(service):
    policy = {"monitor": "loss", "keep_best": 1}
    (best,) = service.launch([1], **policy)
    service.submit(1, 9, policy=policy)
    service.back_up()
    service.launch([8], 2, **policy)
    service.call("DeleteJob", job=best.id)
    service.launch([2], 3, **policy)
    service.restore()
    service.launch([5], 4, **policy)
    assert (service.kept(), service.pointer("best").spec.step) == ([(3, 2), (4, 5)], 3)
    gone, ended = service.jobs(include_removed=True)[:2]
    assert (gone.removed, ended.state, ended.error.code) == (
        True,
        pb.JOB_STATE_SKIPPED,
        "already_removed",
    )


def test_a_chunk_that_was_collected_since_the_backup_is_asked_for_again(service):
    frozen = snapshot()
    service.export(0, files=frozen)
    service.back_up()
    service.export(1)
    service.restore(serves=False)
    assert not service.submit(2, files=frozen).id
    assert service.export(2, files=frozen).state == pb.JOB_STATE_SUCCEEDED


def test_a_queued_job_finds_its_chunk_under_the_key_that_it_has_by_now(service):
    job = service.submit(0, files=snapshot(b"weights"))
    service.back_up()
    service.call("CancelJob", job=job.id)
    service.call("DeleteJob", job=job.id)
    service.sweep()
    service.submit(1, files=snapshot(b"weights"))
    service.restore()
    assert (service.work(), service.steps()) == ([1, 0], [0, 1])


def test_a_new_database_goes_on_where_the_lost_one_was(service):
    policy = {"monitor": "loss", "keep_best": 1}
    _, best, newest = service.launch([3, 1, 2], **policy)
    service.lose_database()
    assert service.submit(2, job_id=newest.id).state == pb.JOB_STATE_SUCCEEDED
    resumed = service.launch([5], 3, **policy)
    assert (service.steps(), service.pointer("best").id) == ([1, 3], best.id)
    assert not resumed[0].warnings


def test_exports_of_the_first_release_are_adopted_and_stay_until_pruned(service):
    _, best, _ = service.launch([3, 1, float("nan")], monitor="loss")
    for path in service.storage.glob("runs/*/*/manifest.json"):
        manifest, written = json.loads(path.read_bytes()), path.stat().st_mtime
        for key in ("order_time", "policy", "launch", "series", "pushed", "proof"):
            del manifest[key]
        if manifest["step"] == 0:
            manifest["submit_time"] = "2999-01-01T00:00:00Z"
        path.write_text(json.dumps(manifest))
        os.utime(path, (written, written))
    service.lose_database()
    service.sweep()
    assert service.pointer("best").id == best.id
    service.launch([5, 4], 3, monitor="loss", keep_best=1)
    assert service.steps() == [0, 1, 2, 4]
    assert (service.pointer("best").id, service.pointer("latest").spec.step) == (best.id, 4)


def test_what_is_no_complete_export_is_neither_adopted_nor_touched(service):
    folders = [Path(job.location) for job in service.launch([1] * 5)]
    service.export(5, files=BROKEN)
    (folders[0] / "manifest.json").unlink()
    (folders[1] / "manifest.json").write_bytes(b"\xff{")
    (folders[2] / "weights.safetensors").write_bytes(b"short")
    (folders[3] / "weights.safetensors").unlink()
    shutil.copytree(folders[4], folders[4].with_name("step-keep-this.1"))
    shutil.copytree(folders[4].parent, folders[4].parent.with_name("copy"))
    (folders[4].parent / "notes.json").write_text("[]")
    before = files(service)
    service.lose_database(serves=False)
    found = service.backend.guard.reindex()
    service.sweep()
    assert (found.adopted, len(found.passed_over), files(service)) == (1, 5 + 6, before)
    assert [job.spec.step for job in service.jobs()] == [4, 5]  # That one has its snapshot.


def test_an_export_that_was_away_during_a_reindex_returns_with_the_next(service):
    (job,) = service.launch([1])
    away = Path(job.location).rename(service.storage.parent / "away")
    assert service.backend.guard.reindex().missing == 1
    service.sweep()
    away.rename(job.location)
    assert service.backend.guard.reindex().adopted == 1
    service.sweep()
    assert service.pointer("latest").id == job.id


def test_reindexing_a_sound_database_changes_nothing(service):
    deleted, *_ = service.launch([1, 2])
    service.call("DeleteJob", job=deleted.id)  # Its folder has yet to go.
    service.submit(2)
    service.attempt(*service.claim())  # Its folder is complete, and its worker about to say so.
    before = service.jobs()
    found = service.backend.guard.reindex()
    assert (found.adopted, found.missing, found.passed_over) == (0, 0, {})
    assert service.jobs() == before


def test_a_storage_that_is_away_is_not_taken_for_an_empty_one(service):
    service.launch([1])
    backend = service.backend
    with unplugged(service.storage), pytest.raises(Outage):
        Reindexing(backend.database, backend.storage, backend.lifecycle, None).run()
    assert service.steps() == [0]


def test_a_process_stops_catching_up_once_another_has(service):
    backend = service.backend
    with pytest.raises(Overtaken):
        Reindexing(backend.database, backend.storage, backend.lifecycle, Lag(None, 0)).run()


def test_a_marker_that_a_slow_process_set_back_is_mended(service):
    storage = service.backend.storage
    old = storage.marker()
    service.launch([1])
    storage.mark(old)
    service.sweep()
    with service.backend.database.read() as tx:
        assert tx.execute(schema.storage.select()).one().generation == storage.marker().generation


def test_no_job_succeeds_without_files_that_the_storage_claimed_to_have(service, monkeypatch):
    service.launch([1], keep_last=1)
    service.submit(1, policy={"keep_last": 1})
    monkeypatch.setattr(service.backend.storage, "put_file", lambda key, path: None)
    with pytest.raises(Outage, match=r"weights\.safetensors"):
        service.work()
    assert service.steps() == [0]


def reindex(env, code=0):
    command = [sys.executable, "-m", "offramp", "reindex"]
    env = {name: str(value) for name, value in env.items()}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def test_the_command_rebuilds_a_database_from_a_bucket(
    cluster_env, postgres, start_server, connect
):
    assert "there is no storage" in reindex(cluster_env, code=2)
    server = start_server(env=cluster_env)
    api, policy = connect(server), {"monitor": "loss"}
    best = api.export(RUN, snapshot(b"best"), step=0, metrics={"loss": 1}, policy=policy)
    api.SetAlias(job=best.id, alias="production")
    api.PinJob(job=best.id, pinned=True)
    server.stop()

    server.env |= postgres.new_database()
    assert "Adopted 1 export" in reindex(server.env)
    server.start()
    api.export(RUN, step=1, metrics={"loss": 2}, policy=policy)
    found = api.job(f"{RUN}@best")
    assert (found.id, found.pinned, found.aliases) == (best.id, True, ["production"])
    assert tensor_bytes(api.read(found.id)) == b"best"
    assert "Adopted 0 export" in reindex(server.env)
    assert "Traceback" not in server.log
