"""One server with SQLite, killed, stopped and short of room."""

import secrets
import signal
import subprocess

import pytest

from offramp.v1 import export_pb2 as pb
from tests.service.stalling import await_running, prepare, stalled
from tests.support import Server, eventually
from tests.support.protocol import named, refused, snapshot, tensor_bytes


def storage_of(server):
    return server.data_dir / "storage"


def test_running_and_queued_jobs_survive_a_kill(start_server, connect):
    server = start_server()
    api = connect(server)
    contents = [secrets.token_bytes(100) for _ in range(3)]
    creators = [prepare(api, "run", snapshot(data)) for data in contents]
    with stalled(storage_of(server)):
        jobs = [await_running(api, creators[0]()), *(create() for create in creators[1:])]
        server.kill()
    server.start()
    assert [api.wait(job).attempts for job in jobs] == [2, 1, 1]
    assert [tensor_bytes(api.read(job)) for job in jobs] == contents
    assert len(api.ListWorkers().workers) == 1
    eventually(lambda: len(list(server.data_dir.glob("work/*"))) == 1)


def test_a_job_that_keeps_killing_workers_fails_and_keeps_its_weights(start_server, connect):
    server = start_server("--max-attempts", 1)
    api = connect(server)
    create = prepare(api, "run", named("any:factory"))
    with stalled(storage_of(server)):
        job_id = await_running(api, create())
        server.kill()
    server.start()
    job = api.wait(job_id)
    assert (job.state, job.error.code) == (pb.JOB_STATE_FAILED, "worker_lost")
    assert "died in the stage" in job.error.message
    assert {each.name for each in job.artifacts} == {"weights.safetensors", "manifest.json"}


def test_sigterm_lets_the_running_job_finish_and_starts_no_other(start_server, connect):
    server = start_server("--drain-seconds", 200)
    api = connect(server)
    create = prepare(api, "run")
    with stalled(storage_of(server)):
        running, queued = await_running(api, create()), create()
        waiters = [
            api.stub.WaitJob.future(pb.WaitJobRequest(job=job), **api.options)
            for job in (running, queued)
        ]
        server.send_signal(signal.SIGTERM)
        eventually(lambda: "waiting for running jobs" in server.log)
    states = [waiter.result().job.state for waiter in waiters]
    assert states == [pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_QUEUED]
    assert server.process.wait(60) == 0
    assert not list(server.data_dir.glob("work/*"))


def test_a_second_signal_hands_the_job_back_at_no_cost_to_it(start_server, connect):
    server = start_server("--drain-seconds", 200, "--max-attempts", 1)
    api = connect(server)
    create = prepare(api, "run")
    with stalled(storage_of(server)):
        job = await_running(api, create())
        server.send_signal(signal.SIGINT)
        eventually(lambda: "waiting for running jobs" in server.log)
        assert server.stop() == 0
    server.start()
    assert api.wait(job).state == pb.JOB_STATE_SUCCEEDED
    assert not server.events("job lost an attempt")


def test_workers_run_that_many_jobs_at_once(start_server, connect):
    server = start_server("--workers", 2)
    api = connect(server)
    create = prepare(api, "run")
    with stalled(storage_of(server)):
        await_running(api, create())
        await_running(api, create())
        third = api.WaitJob(job=create(), timeout_seconds=1).job
        assert third.state == pb.JOB_STATE_QUEUED
    assert api.wait(third.id).state == pb.JOB_STATE_SUCCEEDED


def test_a_run_that_floods_the_queue_does_not_starve_another(start_server, connect):
    server = start_server("--workers", 0)
    api = connect(server)
    flood = prepare(api, "flood")
    flooded = [flood() for _ in range(40)]
    late = api.submit("other")
    server.flags = []
    server.restart()
    api.wait(late.id)
    started = [event["job_id"] for event in server.events("job started")]
    assert started.index(late.id) == 1
    started.remove(late.id)
    assert started == [flooded[-1], *flooded[:-1]][: len(started)]


def test_a_token_with_many_runs_gets_no_more_turns_than_another(start_server, connect, tmp_path):
    (tmp_path / "tokens").write_text("named other-team\n")
    server = start_server("--workers", 0, "--tokens-file", tmp_path / "tokens")
    for number in range(90):
        connect(server).submit(f"sweep-{number % 30}")
    api = connect(server, "other-team")
    few = [api.submit("small").id for _ in range(3)]
    server.flags = server.flags[2:]
    server.restart()
    assert {api.wait(job).state for job in few} == {pb.JOB_STATE_SUCCEEDED}
    started = server.events("job started")
    # Each turn goes to one of the two by chance, so this fails once in a billion times.
    assert [event["run"] for event in started[:40]].count("small") == 3
    runs = [event["run"] for event in started if event["run"] != "small"][:30]
    assert len(set(runs)) == len(runs)


def test_a_job_that_kills_even_its_last_attempt_ends_and_can_be_retried(start_server, connect):
    server = start_server("--max-attempts", 1)
    api = connect(server)
    with stalled(storage_of(server)):
        job_id = api.submit("run").id
        for attempt in (1, 2):
            eventually(lambda n=attempt: api.job(job_id).attempts == n)
            server.kill()
            server.start()
        job = api.wait(job_id)
    assert (job.error.code, job.attempts) == ("worker_lost", 2)
    api.RetryJob(job=job_id)
    assert api.wait(job_id).state == pb.JOB_STATE_SUCCEEDED
    assert "Traceback" not in server.log


def test_a_snapshot_that_would_overfill_the_disk_waits_for_a_larger_one(start_server, connect):
    server = start_server("--job-input-bytes", 1000)
    api = connect(server)
    job = api.wait(api.submit("run", snapshot(bytes(2000))).id)
    assert (job.error.code, "--job-input-bytes" in job.error.message) == ("too_large", True)
    server.flags = []
    server.restart()
    api.RetryJob(job=job.id)
    assert tensor_bytes(api.read(api.wait(job.id).id)) == bytes(2000)


def test_a_damaged_chunk_fails_its_job_until_it_is_sent_again(start_server, connect):
    server = start_server()
    api = connect(server)
    files = snapshot()
    create = prepare(api, "run", files)
    for path in storage_of(server).glob("chunks/*/*"):
        if path.read_bytes() == files["weights.safetensors"]:
            path.write_bytes(path.read_bytes()[:-1] + b"?")
    job = api.wait(create())
    assert (job.error.code, list(job.artifacts)) == ("damaged_storage", [])
    api.upload(files)
    api.RetryJob(job=job.id)
    assert api.wait(job.id).state == pb.JOB_STATE_SUCCEEDED


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "offramp-test", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_uploads_leave_room_for_the_jobs_that_were_accepted(start_server, connect):
    api = connect(start_server("--min-free-bytes", "1000PB"))
    with refused("RESOURCE_EXHAUSTED", "disk is full"):
        api.put(b"chunk")


def test_a_full_disk_is_named_and_loses_nothing(tmp_path, small_disk, connect):
    def fill(leave):
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(48 * 2**20))
        with (small_disk / "filler").open("r+b") as file:
            file.truncate(file.seek(0, 2) - leave)

    with Server(tmp_path, "--data-dir", small_disk, "--min-free-bytes", 0) as server:
        api = connect(server)
        data = secrets.token_bytes(10 * 2**20)
        create = prepare(api, "run", snapshot(data))
        fill(leave=4 * 2**20)
        job = create()
        with refused("RESOURCE_EXHAUSTED", "disk is full"):
            api.put(secrets.token_bytes(8 * 2**20))
        eventually(lambda: server.events("job put off by an outage"))

        fill(leave=0)
        with refused("RESOURCE_EXHAUSTED", "is full"):
            for _ in range(1000):  # The database's log has some room of its own.
                create()
        assert api.job(job).state in (pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)

        (small_disk / "filler").unlink()
        assert api.wait(job).state == pb.JOB_STATE_SUCCEEDED
        assert tensor_bytes(api.read(job)) == data
