import json
import math
import secrets

import pytest

from offramp.v1 import export_pb2 as pb
from tests.support.protocol import digest, refused, shard, snapshot, tensor_bytes


def pending(api, run, **spec):
    return api.submit(run, shard(b"ab", 0, 2), shard={"rank": 0, "world_size": 2}, **spec)


def test_weights_come_back_with_a_manifest_that_describes_them(api, run_name):
    data = secrets.token_bytes(100_000)
    files = api.upload(snapshot(data, versions={"torch": "2.6.0"}), chunk_bytes=7001)
    spec = {"run": run_name, "name": "best so far", "step": 7, "metrics": {"loss/val": 0.5}}
    job_id = secrets.token_hex(8)
    api.CreateJob(job_id=job_id, spec=spec, files=files, uploaded_bytes=123, upload_seconds=1.5)
    job = api.wait(job_id)

    assert (job.state, job.stage, job.attempts) == (pb.JOB_STATE_SUCCEEDED, "", 1)
    assert (job.uploaded_bytes, job.timings["upload"]) == (123, 1.5)
    assert set(job.timings) == {"upload", "queue", "rebuild", "publish"}
    times = [time.ToNanoseconds() for time in (job.create_time, job.start_time, job.finish_time)]
    assert times == sorted(times)
    assert job.location.endswith(f"/runs/{run_name}/step-00000007_best-so-far_{job_id}.1/")
    stored = {each.name: api.read(job_id, each.name) for each in job.artifacts}
    assert [each.digest for each in job.artifacts] == [digest(each) for each in stored.values()]
    assert tensor_bytes(stored["weights.safetensors"]) == data

    manifest = json.loads(stored["manifest.json"])
    weights = digest(stored["weights.safetensors"])
    assert manifest == manifest | spec | {
        "format": 1,
        "job_id": job_id,
        "error": None,
        "files": {"weights.safetensors": {"sha256": weights.sha256, "size": weights.size}},
        "timings": dict(job.timings),
        "trainer_versions": {"torch": "2.6.0"},
    }


def test_metrics_that_are_not_finite_survive_and_keep_the_manifest_valid_json(api, run_name):
    job = api.export(run_name, metrics={"a": math.nan, "b": -math.inf})
    assert math.isnan(job.spec.metrics["a"])
    manifest = json.loads(api.read(job.id, "manifest.json"), parse_constant=pytest.fail)
    assert manifest["metrics"] == {"a": "NaN", "b": "-Infinity"}


def test_repeating_a_request_gives_the_same_job(api, run_name):
    files, metrics = snapshot(), {"nan": math.nan, **{f"m{n}": n for n in range(20)}}
    job = api.export(run_name, files, metrics=metrics)
    again = api.submit(run_name, files, job_id=job.id, metrics=dict(reversed(metrics.items())))
    assert (again.state, again.attempts, again.location) == (job.state, 1, job.location)
    assert len(api.steps(run_name)) == 1


@pytest.mark.parametrize("change", [{"files": None}, {"step": 2}, {"run": "another"}])
def test_an_id_cannot_be_used_for_other_contents(api, run_name, change):
    request = {"run": run_name, "files": snapshot(), "step": 1}
    job = api.submit(**request)
    with refused("ALREADY_EXISTS", job.id):
        api.submit(job_id=job.id, **request | change)


@pytest.mark.parametrize("run", ["", "..", "../up", "a/b", ".hidden", "a@b", "x" * 129, "a\n", "é"])
def test_a_run_cannot_be_named_like_a_path(api, run):
    with refused("INVALID_ARGUMENT", "not a valid run name"):
        api.submit(run)


def test_a_snapshot_can_only_have_known_files(api, run_name):
    with refused("INVALID_ARGUMENT", "has no file '../weights.safetensors'"):
        api.submit(run_name, {"../weights.safetensors": b"x"})


@pytest.mark.parametrize(
    ("name", "saying"), [("weights.safetensors", "is truncated"), ("snapshot.json", "malformed")]
)
def test_a_truncated_snapshot_fails_with_the_cause_and_publishes_nothing(
    api, run_name, name, saying
):
    files = snapshot()
    job = api.wait(api.submit(run_name, files | {name: files[name][:-1]}).id)
    assert (job.state, job.stage, job.error.code) == (
        pb.JOB_STATE_FAILED,
        "rebuild",
        "bad_snapshot",
    )
    assert saying in job.error.message
    assert (list(job.artifacts), job.location) == ([], "")


def test_a_dry_run_publishes_nothing_and_is_not_listed(api, run_name):
    job = api.export(run_name, dry_run=True)
    assert (list(job.artifacts), job.location, api.steps(run_name)) == ([], "", [])
    assert run_name not in [run.name for run in api.ListRuns(page_size=1000).runs]
    with refused("NOT_FOUND", "no successful job"):
        api.job(f"{run_name}@latest")


def test_waiting_returns_the_job_as_it_is_when_the_time_is_up(api, run_name):
    job = pending(api, run_name)
    assert api.WaitJob(job=job.id, timeout_seconds=0.01).job == job


def test_cancelling_ends_a_wait_and_leaves_a_final_job_alone(api, run_name):
    job = pending(api, run_name)
    waiter = api.stub.WaitJob.future(pb.WaitJobRequest(job=job.id), **api.options)
    cancelled = api.CancelJob(job=job.id).job
    assert (cancelled.state, cancelled.error.code) == (pb.JOB_STATE_CANCELLED, "cancelled")
    assert waiter.result().job == cancelled
    done = api.export(run_name)
    assert api.CancelJob(job=done.id).job == done


def test_only_a_failed_or_cancelled_job_can_be_retried(api, run_name):
    failed = api.wait(api.submit(run_name, {"snapshot.json": b"{"}).id)
    retried = api.RetryJob(job=failed.id).job
    assert (retried.state, retried.HasField("error")) == (pb.JOB_STATE_QUEUED, False)
    assert api.wait(failed.id).attempts == 2
    with refused("FAILED_PRECONDITION", "is SUCCEEDED"):
        api.RetryJob(job=api.export(run_name).id)


@pytest.mark.parametrize(
    "call", ["GetJob", "WaitJob", "CancelJob", "RetryJob", "GetJobLogs", "DeleteJob", "PinJob"]
)
def test_an_unknown_job_is_not_found(api, call):
    for reference in ("no-such-job", "short", "no-such-run@best", "@"):
        with refused("NOT_FOUND"):
            getattr(api, call)(job=reference)


def test_pages_list_each_job_once_in_order_of_submission(api, run_name):
    for step, at in enumerate([30, 10, 20, 20, 40]):
        api.export(run_name, step=step, at=at, job_id=f"{secrets.token_hex(4)}-{step}")
    api.CancelJob(job=pending(api, run_name, step=5, at=25).id)

    def pages(**fields):
        token = ""
        while True:
            page = api.ListJobs(run=run_name, page_size=2, page_token=token, **fields)
            yield [job.spec.step for job in page.jobs]
            if not (token := page.next_page_token):
                return

    oldest_first = list(pages())
    assert oldest_first in ([[1, 2], [3, 5], [0, 4]], [[1, 3], [2, 5], [0, 4]])
    assert list(pages(newest_first=True)) == [page[::-1] for page in oldest_first[::-1]]
    assert list(pages(states=[pb.JOB_STATE_CANCELLED])) == [[5]]
    with refused("INVALID_ARGUMENT", "page_token"):
        api.ListJobs(page_token="made up")


def test_a_page_of_large_jobs_stays_within_a_default_client_s_limit(api, run_name):
    metrics = {f"{number:0256}": 0.0 for number in range(4000)}
    jobs = [api.export(run_name, metrics=metrics) for _ in range(4)]
    first = api.ListJobs(run=run_name)
    second = api.ListJobs(run=run_name, page_token=first.next_page_token)
    assert first.ByteSize() < 4 * 2**20
    assert [*first.jobs, *second.jobs] == jobs
    for job in jobs:
        api.DeleteJob(job=job.id)


def test_a_download_can_resume_at_any_offset(api, run_name):
    job = api.export(run_name, snapshot(secrets.token_bytes(3 * 2**20)))
    whole = api.read(job.id)
    for offset in (1, 2**20 + 5, len(whole)):
        assert api.read(job.id, offset=offset, sha256=digest(whole).sha256) == whole[offset:]
    with refused("OUT_OF_RANGE"):
        api.read(job.id, offset=len(whole) + 1)
    with refused("ABORTED", "another hash"):
        api.read(job.id, sha256="0" * 64)
    with refused("NOT_FOUND", "It has: weights.safetensors, manifest.json"):
        api.read(job.id, "../../../offramp.json")


def test_the_server_describes_itself_and_its_worker(api):
    info = api.GetServerInfo()
    assert set(info.versions) == {"offramp", "python", "torch", "onnx", "onnxruntime"}
    assert len(info.limits.ListFields()) == len(pb.Limits.DESCRIPTOR.fields)
    (worker,) = api.ListWorkers().workers
    assert worker.alive
    assert worker.versions == info.versions
