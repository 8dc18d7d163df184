import math

import pytest

from offramp.v1 import export_pb2 as pb
from tests.support.protocol import refused, shard, snapshot


@pytest.fixture
def export(api, run_name):
    def export(step, loss=None, at=None, **policy):
        metrics = {} if loss is None else {"loss": loss}
        return api.export(run_name, step=step, at=at, metrics=metrics, policy=policy)

    return export


@pytest.fixture
def step_of(api, run_name):
    return lambda name: api.job(f"{run_name}@{name}").spec.step


def test_latest_goes_by_submission_and_not_by_step_or_arrival(export, step_of):
    export(5, at=300)  # Replayed after a resume.
    export(9, at=200)
    assert step_of("latest") == 5


@pytest.mark.parametrize(("mode", "best"), [(pb.MODE_UNSPECIFIED, 2), (pb.MODE_MAX, 5)])
def test_best_is_the_first_job_with_the_best_number(export, step_of, mode, best):
    for step, loss in enumerate([math.nan, 2, 1, 1, None, math.inf]):
        export(step, loss, monitor="loss", mode=mode)
    assert step_of("best") == best


def test_a_run_with_only_nan_has_no_best(export, step_of):
    export(0, math.nan, monitor="loss")
    with refused("NOT_FOUND", "no best job"):
        step_of("best")


def test_failed_jobs_are_neither_best_nor_latest_nor_counted(api, run_name, export, step_of):
    policy = {"monitor": "loss", "keep_last": 1}
    export(0, 5, **policy)
    bad = api.submit(run_name, {"snapshot.json": b"{"}, step=1, metrics={"loss": 1}, policy=policy)
    api.wait(bad.id)
    assert (step_of("best"), step_of("latest"), api.steps(run_name)) == (0, 0, [0, 1])


def test_the_monitor_of_the_job_submitted_last_ranks_the_whole_run(export, step_of):
    export(0, 1, at=100, monitor="loss")
    export(1, 3, at=200, monitor="loss")
    export(2, 2, at=400, monitor="loss", mode=pb.MODE_MAX)
    export(3, 2, at=300, monitor="loss", keep_last=1)
    assert step_of("best") == 1


def test_a_job_without_a_monitor_leaves_the_run_its_best(export, step_of):
    export(0, 3, monitor="loss", mode=pb.MODE_MAX)
    export(1, 1, monitor="loss", mode=pb.MODE_MAX)
    export(2)
    assert step_of("best") == 0


def test_retention_keeps_the_best_and_the_last(api, run_name, export):
    for step, loss in enumerate([3, 1, math.nan, 2, 9, 8, 7]):
        export(step, loss, monitor="loss", keep_best=2, keep_last=2)
    assert api.steps(run_name) == [1, 3, 5, 6]


def test_waiting_for_a_job_that_retention_removed_still_tells_how_it_ended(api, export):
    first = export(0, keep_last=1)
    export(1, keep_last=1)
    ended = api.wait(first.id)
    assert (ended.state, list(ended.artifacts)) == (pb.JOB_STATE_SUCCEEDED, [])
    assert "removed" in ended.warnings[-1]
    with refused("NOT_FOUND", "keep_last"):
        api.job(first.id)


def test_pins_and_aliases_protect_jobs_until_they_are_lifted(api, run_name, export):
    pinned = api.PinJob(job=export(0, keep_last=1).id, pinned=True).job
    aliased = api.SetAlias(job=export(1, keep_last=1).id, alias="production").job
    export(2, keep_last=1)
    assert (pinned.pinned, aliased.aliases, api.steps(run_name)) == (
        True,
        ["production"],
        [0, 1, 2],
    )
    with refused("FAILED_PRECONDITION", "pinned"):
        api.DeleteJob(job=pinned.id)
    with refused("FAILED_PRECONDITION", "'production'"):
        api.DeleteJob(job=aliased.id)
    api.PinJob(job=pinned.id, pinned=False)
    api.DeleteAlias(run=run_name, alias="production")
    for job in (pinned, aliased):
        assert api.job(job.id).HasField("kept_until")
        api.DeleteJob(job=job.id)
    assert api.steps(run_name) == [2]


def test_an_alias_moves_and_works_wherever_an_id_does(api, run_name, export):
    old, new = export(0), export(1)
    api.SetAlias(job=old.id, alias="production")
    api.SetAlias(job=f"{run_name}@latest", alias="production")
    assert api.job(old.id).aliases == []
    assert api.wait(f"{run_name}@production").id == new.id
    assert api.read(f"{run_name}@production") == api.read(new.id)


def test_aliases_are_checked(api, run_name, export):
    job = export(0)
    for alias in ("best", "Latest", "a/b", ""):
        with refused("INVALID_ARGUMENT"):
            api.SetAlias(job=job.id, alias=alias)
    with refused("NOT_FOUND", "no alias 'staging'"):
        api.DeleteAlias(run=run_name, alias="staging")
    with refused("FAILED_PRECONDITION", "dry run"):
        api.SetAlias(job=api.export(run_name, dry_run=True).id, alias="staging")


def test_keep_best_needs_a_monitor(export):
    with refused("INVALID_ARGUMENT", "needs a `monitor`"):
        export(0, keep_best=1)


def test_a_deleted_job_stays_deleted_and_latest_moves_back(api, run_name, export, step_of):
    export(0)
    files = snapshot()
    job = api.export(run_name, files, step=1)
    api.DeleteJob(job=f"{run_name}@latest")
    assert step_of("latest") == 0
    with refused("NOT_FOUND", "was deleted"):
        api.wait(job.id)
    with refused("FAILED_PRECONDITION", "was deleted"):
        api.submit(run_name, files, step=1, job_id=job.id)


def test_a_job_that_is_not_final_cannot_be_deleted(api, run_name):
    job = api.submit(run_name, shard(b"ab", 0, 2), shard={"world_size": 2})
    with refused("FAILED_PRECONDITION", "is PENDING"):
        api.DeleteJob(job=job.id)


def test_runs_are_listed_by_name_until_their_last_job_is_deleted(api, run_name, export):
    def runs():
        token = ""
        while True:
            page = api.ListRuns(page_size=7, page_token=token)
            yield from page.runs
            if not (token := page.next_page_token):
                return

    best, latest = export(0, 1, at=100, monitor="loss"), export(1, 2, at=200, monitor="loss")
    names = [run.name for run in runs()]
    assert names == sorted(set(names))
    (run,) = (run for run in runs() if run.name == run_name)
    assert dict(run.aliases) == {"best": best.id, "latest": latest.id}
    assert dict(run.job_counts) == {"succeeded": 2}
    assert (run.policy.monitor, run.last_submit_time.seconds) == ("loss", 200)
    for job in (best, latest):
        api.DeleteJob(job=job.id)
    assert run_name not in [run.name for run in runs()]
