"""A trainer that is faster than its worker."""

from offramp.v1 import export_pb2 as pb
from tests.service.inprocess import BROKEN

LAUNCH = {"id": "one", "first_step": 0}


def flood(service, losses, first_step=0, **policy):
    return [
        service.submit(step, loss, policy=policy, launch=LAUNCH)
        for step, loss in enumerate(losses, first_step)
    ]


def test_the_newest_and_the_best_go_first_and_then_the_oldest(service):
    flood(service, [5, 4, 1, 3, 6, 7], monitor="loss")
    assert service.work() == [5, 2, 0, 1, 3, 4]
    assert service.pointer("latest").spec.step == 5


def test_a_steady_stream_of_newer_jobs_holds_up_neither_the_best_nor_the_newest(service):
    flood(service, [5, 1, 5], monitor="loss")
    started = []
    for step in range(3, 9, 2):
        started += service.work(1)
        flood(service, [5, 5], step, monitor="loss")
    assert started == [2, 1, 6]


def test_a_job_that_somebody_waits_for_goes_before_the_backlog(service):
    flood(service, [1, 1])
    service.submit(100, dry_run=True)
    service.submit(101, pushed=True)
    flood(service, [1], 2)
    assert service.work() == [100, 101, 2, 0, 1]


def test_each_launch_is_told_once_of_a_backlog(service):
    jobs = flood(service, [1] * 14)
    assert [step for step, job in enumerate(jobs) if job.warnings] == [10]
    assert "backlog" in jobs[10].warnings[0]
    assert service.submit(14, launch={"id": "resumed", "first_step": 14}).warnings


def test_only_jobs_that_retention_would_remove_at_once_are_skipped(service):
    policy = {"monitor": "loss", "keep_best": 2, "keep_last": 2, "skip_superseded": True}
    jobs = flood(service, [9, 1, 8, 2, 7, 6, 5, 4], **policy)
    service.call("PinJob", job=jobs[0].id, pinned=True)
    assert service.work() == [7, 1, 6, 3, 0]
    assert service.steps() == [0, 1, 3, 6, 7]
    skipped = service.jobs(states=[pb.JOB_STATE_SKIPPED])
    assert [(job.spec.step, job.error.code) for job in skipped] == [
        (step, "superseded") for step in (2, 4, 5)
    ]
    late = service.submit(1, 9, at=jobs[1].spec.submit_time.seconds, policy=policy, launch=LAUNCH)
    assert late.state == pb.JOB_STATE_SKIPPED


def test_a_newer_job_that_fails_supersedes_nothing(service):
    policy = {"keep_last": 1, "skip_superseded": True}
    flood(service, [1, 1], **policy)
    service.submit(2, files=BROKEN, policy=policy, launch=LAUNCH)
    assert (service.work(), service.steps()) == ([2, 1], [1])


def test_nothing_is_skipped_unasked(service):
    flood(service, [1, 1, 1], keep_last=1)
    assert service.work() == [2, 0, 1]
