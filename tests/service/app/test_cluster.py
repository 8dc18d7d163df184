"""Replicas and workers that share PostgreSQL and storage, and nothing else."""

import json
import secrets
import time
from contextlib import contextmanager

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from offramp.v1 import export_pb2 as pb
from tests.service.stalling import await_running, prepare, stalled
from tests.support import eventually
from tests.support.protocol import refused, shard, snapshot, tensor_bytes


def is_serving(api):
    answer = health_pb2_grpc.HealthStub(api.channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == answer.SERVING


@contextmanager
def down(daemon):
    daemon.kill()
    try:
        yield
    finally:
        daemon.start()


def test_replicas_that_start_together_serve_as_one(
    cluster_env, start_server, start_worker, connect, minio
):
    replicas = [start_server("--workers", 0, env=cluster_env, wait=False) for _ in range(2)]
    worker = start_worker(env=cluster_env, wait=False)
    for process in (*replicas, worker):
        process.wait_until_ready()
    one, other = map(connect, replicas)

    whole, job_id = secrets.token_bytes(64), secrets.token_hex(8)
    for rank, api in enumerate((one, other)):
        api.submit(
            "run", shard(whole, rank, 2), job_id=job_id, shard={"rank": rank, "world_size": 2}
        )
    assert one.wait(job_id).state == pb.JOB_STATE_SUCCEEDED
    assert tensor_bytes(other.read("run@latest")) == whole
    assert [each.id for each in one.ListWorkers().workers] == [worker.id]

    # With S3 access alone, the pointer leads to the files.
    client, bucket = minio.client(), cluster_env["OFFRAMP_STORAGE_URL"].split("/")[2]

    def get(key):
        with client.get_object(bucket_name=bucket, object_name=f"exports/runs/run/{key}") as body:
            return body.read()

    listing = {"bucket_name": bucket, "prefix": "exports/runs/run/latest"}
    eventually(lambda: list(client.list_objects(**listing)))
    pointer = json.loads(get("latest.json"))
    assert tensor_bytes(get(f"{pointer['folder']}/weights.safetensors")) == whole

    assert worker.stop() == 0
    assert not one.ListWorkers().workers


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_silent_worker_s_job_moves_to_another(
    fault, postgres, tmp_path, start_server, start_worker, connect
):
    storage = tmp_path / "storage"
    env = postgres.new_database() | {"OFFRAMP_STORAGE_URL": storage}
    api = connect(start_server("--workers", 0, env=env))
    flags = ("--worker-timeout-seconds", 3)
    first = start_worker(*flags, env=env)
    create = prepare(api, "run")
    with stalled(storage):
        job_id = await_running(api, create())
        assert api.ListWorkers().workers[0].job_ids == [job_id]
        getattr(first, fault)()
    start_worker(*flags, env=env)

    job = api.wait(job_id)
    assert (job.state, job.attempts) == (pb.JOB_STATE_SUCCEEDED, 2)
    assert not next(each for each in api.ListWorkers().workers if each.id == first.id).alive
    first.stop()  # One that was frozen wakes, and must leave the other's result alone.
    assert api.job(job_id) == job
    assert "Traceback" not in first.log
    eventually(lambda: len(list(storage.glob("runs/run/*/"))) == 1)
    assert api.read(job_id)


def test_a_small_worker_leaves_to_a_large_one_what_it_cannot_run(
    postgres, tmp_path, start_server, start_worker, connect
):
    storage = tmp_path / "storage"
    env = postgres.new_database() | {"OFFRAMP_STORAGE_URL": storage}
    server = start_server("--workers", 2, env=env)
    api, small = connect(server), start_worker(env=env)
    create = prepare(api, "run")
    with stalled(storage):
        jobs = [create() for _ in range(4)]
        eventually(lambda: sorted(len(w.job_ids) for w in api.ListWorkers().workers) == [1, 2])
        queued = len(server.events("job queued") + small.events("job queued"))
        time.sleep(5)  # With every slot taken, the fourth ticket stays where it is.
        assert len(server.events("job queued") + small.events("job queued")) == queued
    assert [api.wait(job).attempts for job in jobs] == [1] * 4


def test_outages_show_in_health_and_fail_no_job(
    cluster_env, start_server, start_worker, connect, minio, postgres
):
    flags = ("--worker-timeout-seconds", 6)
    api = connect(start_server("--workers", 0, env=cluster_env))
    workers = [start_worker(*flags, env=cluster_env) for _ in range(2)]
    assert is_serving(api)
    data = secrets.token_bytes(100)
    create = prepare(api, "run", snapshot(data))

    for worker in workers:
        worker.freeze()
    job_id = create()
    with down(minio):
        for worker in workers:
            worker.thaw()
        await_running(api, job_id)
        with refused("UNAVAILABLE", "storage is out of reach"):
            create()
        eventually(lambda: not is_serving(api))
        with refused("UNAVAILABLE", "storage is out of reach"):
            api.put(b"chunk")
        with down(postgres):
            with refused("UNAVAILABLE", "database is out of reach"):
                api.job(job_id)
            time.sleep(7)  # Past the timeout: afterwards, each worker finds the other's beat old.

    job = api.wait(job_id)
    assert (job.state, job.attempts) == (pb.JOB_STATE_SUCCEEDED, 1)
    assert tensor_bytes(api.read(job_id)) == data
    eventually(lambda: is_serving(api))
    api.export("run")
