"""A second launch under the same run name."""

import time

import pytest

from offramp.v1 import export_pb2 as pb
from offramp_service.base.errors import NotFound
from tests.service.inprocess import BROKEN, RUN

BEST_3 = {"monitor": "loss", "keep_best": 3}
BEST_1 = {"monitor": "loss", "keep_best": 1}
either_client = pytest.mark.parametrize("as_released", [False, True], ids=["current", "released"])


def warnings(jobs):
    return [text for job in jobs for text in job.warnings if "since removed" not in text]


@either_client
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BEST_3, {"keep_last": 1}),
        (BEST_3, {"monitor": "val/loss", "keep_best": 3, "keep_last": 1}),
        (BEST_3, BEST_1 | {"mode": pb.MODE_MAX}),
        ({}, {"keep_last": 2}),
    ],
)
def test_a_changed_policy_warns_and_removes_nothing_earlier(service, as_released, before, after):
    service.launch([3, 2, 1], as_released=as_released, **before)
    later = service.launch([5, 6, 7], 3, as_released=as_released, **after)
    assert service.steps()[:3] == [0, 1, 2]
    assert 3 not in service.steps()
    (warning,) = warnings(later)
    assert "policy" in warning
    assert f"offramp prune {RUN}" in warning


def test_a_job_that_fails_changes_neither_the_exports_nor_the_best(service):
    service.launch([3, 1, 2], **BEST_3)
    service.export(0, 9, files=BROKEN, policy={"monitor": "accuracy", "keep_last": 1})
    assert service.steps() == [0, 1, 2]
    assert service.pointer("best").spec.step == 1


@either_client
def test_a_launch_that_starts_over_keeps_its_own_best_and_the_earlier_one(service, as_released):
    service.launch([3, 1, 2], as_released=as_released, **BEST_1)
    again = service.launch([6, 4, 5], as_released=as_released, **BEST_1)
    assert service.kept() == [(1, 1), (2, 2), (1, 4), (2, 5)]
    assert service.pointer("latest").id == again[-1].id
    (warning,) = warnings(again)
    assert "starts again from step 0" in warning


@either_client
def test_a_resumed_launch_goes_on_as_one(service, as_released):
    service.launch([3, 1, 2], as_released=as_released, **BEST_1)
    resumed = service.launch([0.5, 4], 3, as_released=as_released, **BEST_1)
    assert service.kept() == [(3, 0.5), (4, 4)]
    assert not warnings(resumed)


@either_client
def test_a_fresh_training_with_a_later_first_step_spares_the_finished_one(service, as_released):
    for name, steps in (("long", [100, 9800, 9900, 10000]), ("fresh", [150, 300, 450, 600])):
        launch = None if as_released else {"id": name, "first_step": steps[0]}
        jobs = [service.export(step, policy={"keep_last": 3}, launch=launch) for step in steps]
    assert service.steps() == [9800, 9900, 10000, 300, 450, 600]
    if not as_released:
        assert "starts again from step 150" in warnings(jobs)[0]
        service.export(10020, policy={"keep_last": 3}, launch=launch)
        service.launch([1] * 3, 10050, keep_last=3)
        assert service.steps() == [9800, 9900, 10000, 10050, 10051, 10052]


def test_after_a_resume_from_an_older_checkpoint_later_exports_do_not_compete(service):
    service.launch([4, 3, 2, 1, 5], **BEST_1)
    resumed = service.launch([2, 6, 7], 2, **BEST_1)
    assert "had reached step 4" in warnings(resumed)[0]
    assert service.kept() == [(3, 1), (4, 5), (2, 2), (4, 7)]


@pytest.mark.parametrize("steps", [(None, None), (None, 5), (5, None)])
def test_without_steps_no_launch_removes_anothers_export(service, steps):
    for name, step in zip("ab", steps, strict=True):
        launch = {"id": name, "first_step": step}
        jobs = [service.export(step, policy={"keep_last": 1}, launch=launch) for _ in range(2)]
    assert len(service.steps()) == 2
    assert "takes a `step`" in warnings(jobs)[0]


def test_a_restart_is_noticed_though_its_first_snapshot_never_arrives(service):
    service.launch([1, 2], keep_last=2)
    service.export(1, 7, policy={"keep_last": 2}, launch={"id": "again", "first_step": 0})
    assert service.kept() == [(0, 1), (1, 2), (1, 7)]


def test_a_resumption_after_a_short_trial_continues_the_long_training(service):
    service.launch([1] * 6, keep_last=1)
    service.launch([2] * 2, keep_last=1)
    service.launch([3], 6, keep_last=1)
    assert service.kept() == [(1, 2), (6, 3)]


def test_the_resumption_of_a_second_launch_continues_that_one(service):
    service.launch([1] * 5, keep_last=1)
    service.launch([2] * 4, keep_last=1)
    service.launch([3], 5, keep_last=1)
    assert service.kept() == [(4, 1), (5, 3)]


def test_two_launches_at_once_each_keep_their_own(service):
    for step in range(3):
        for loss, name in enumerate("ab"):
            service.export(
                step, loss, policy={"keep_last": 1}, launch={"id": name, "first_step": 0}
            )
    assert service.kept() == [(2, 0), (2, 1)]


def test_a_launch_that_arrives_after_its_own_resumption_joins_it(service):
    service.launch([1, 1], 2, keep_last=2)
    launch = {"id": "first", "first_step": 0}
    late = service.export(1, at=time.time() - 99, age=99, policy={"keep_last": 2}, launch=launch)
    assert (service.steps(), warnings([late])) == ([2, 3], [])


def test_a_removed_job_stays_in_the_history_until_its_run_is_deleted(service):
    first, *_ = service.launch([3, 2, 1], keep_last=1)
    token, history = "", []
    while True:
        fields = {"include_removed": True, "page_size": 2, "newest_first": True}
        page = service.call("ListJobs", run=RUN, page_token=token, **fields)
        history += [(job.spec.step, job.spec.metrics["loss"], job.removed) for job in page.jobs]
        if not (token := page.next_page_token):
            break
    assert history == [(2, 1, False), (1, 2, True), (0, 3, True)]
    assert service.submit(0, job_id=first.id).removed  # As from a sender that heard no answer.
    service.call("DeleteJob", job=f"{RUN}@latest")
    assert not service.jobs(include_removed=True)


def test_pruning_removes_only_what_was_shown_and_is_still_unprotected(service):
    old = service.launch([1, 2, 3, 4])
    new = service.launch([5], 4, keep_last=1)
    shown = list(service.call("PruneRun", run=RUN).job_ids)
    assert (shown, len(service.steps())) == ([job.id for job in old], 5)

    service.call("PinJob", job=old[0].id, pinned=True)
    removed = service.call("PruneRun", run=RUN, job_ids=[*shown[:3], new[0].id]).job_ids
    service.sweep()
    assert (list(removed), service.steps()) == (shown[1:3], [0, 3, 4])
    with pytest.raises(NotFound, match="no run"):
        service.call("PruneRun", run="other")


@pytest.mark.parametrize(("step", "warns"), [(1, True), (None, True), (9, False)])
def test_a_pushed_checkpoint_changes_no_policy_and_warns_unless_it_is_ahead(service, step, warns):
    service.launch([1, 2, 3], keep_last=1)
    pushed = service.export(step, pushed=True)
    assert ["`restore` passes it over" in text for text in pushed.warnings] == [True] * warns
    assert len(service.steps()) == 2
    assert service.call("ListRuns").runs[0].policy.keep_last == 1
