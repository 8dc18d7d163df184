import math

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_service.db.model import Job, Launch, Policy, Spec
from offramp_service.runs.retention import surplus


def run_of(losses):
    return [
        Job(
            id=f"job-{step:04}",
            spec=Spec("run", step=step, metrics={} if loss is None else {"loss": loss}),
            owner="",
            submit_micros=step,
            create_time=0,
        )
        for step, loss in enumerate(losses)
    ]


def kept(jobs, policy):
    removed = {job.id for job in surplus(jobs, policy)}
    return [job for job in jobs if job.id not in removed]


@pytest.mark.parametrize(
    ("losses", "policy", "steps"),
    [
        ([3, 1, 2], Policy("loss"), [0, 1, 2]),
        ([3, 1, 2, 4], Policy(keep_last=2), [2, 3]),
        ([3, 1, 2, 4], Policy(keep_last=0), [3]),
        ([3, 1, 2, 4], Policy("loss", keep_best=1), [1, 3]),
        ([3, 1, 2, 0], Policy("loss", maximize=True, keep_best=2), [0, 2, 3]),
        ([-1, 0, 1, 5], Policy("loss", keep_best=2), [0, 1, 3]),
        ([1, 1, 1], Policy("loss", keep_best=1), [0, 2]),
        ([math.nan, math.inf, math.nan], Policy("loss", keep_best=3), [1, 2]),
        ([None, 2, 1, 3], Policy("loss", keep_best=1), [0, 2, 3]),
        ([None, 2, 1, 3], Policy("loss", keep_best=1, keep_last=1), [2, 3]),
        ([3, 1, 9, 4, 5], Policy("loss", keep_best=1, mode_is_guessed=True), [1, 2, 4]),
        ([3, 1, 2], Policy("misspelled", keep_best=1), [0, 1, 2]),
    ],
)
def test_a_policy_keeps(losses, policy, steps):
    assert [job.spec.step for job in kept(run_of(losses), policy)] == steps


counts = st.none() | st.integers(0, 3)
runs = st.lists(st.none() | st.sampled_from([0, 1, 2, math.nan, -math.inf]), max_size=8).map(run_of)


@settings(derandomize=True, deadline=None, database=None)
@given(
    runs.flatmap(st.permutations), st.builds(Policy, st.just("loss"), st.booleans(), counts, counts)
)
def test_the_order_in_which_jobs_finish_does_not_change_what_is_left(jobs, policy):
    left = []
    for job in jobs:
        left = kept([*left, job], policy)
    assert [job.id for job in left] == [job.id for job in kept(jobs, policy)]


launches = st.lists(
    st.tuples(
        st.none() | st.integers(0, 12),
        st.lists(
            st.tuples(st.integers(0, 9), st.booleans(), st.booleans()), min_size=1, max_size=5
        ),
    ),
    min_size=1,
    max_size=4,
)
policies = st.builds(
    Policy, st.just("loss"), st.booleans(), counts, st.integers(1, 3), st.booleans()
)


def submitted(history):
    """Each launch is a first step, and each job's loss, health, and whether it is marked."""
    for number, (first, jobs) in enumerate(history):
        for index, (loss, is_healthy, is_marked) in enumerate(jobs):
            step = None if first is None else first + index
            yield Job(
                id=f"{number}-{index}",
                spec=Spec("run", "", step, {"loss": loss}, launch=Launch(str(number), first)),
                owner="",
                submit_micros=10 * number + index,
                create_time=0,
                diverged=not is_healthy,
                previous_aliases=("production",) * (is_marked and loss < 3),
            )


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(launches, policies)
def test_an_export_goes_only_for_one_that_can_have_descended_from_it(history, policy):
    left = []
    for new in submitted(history):
        before, left = left, kept([*left, new], policy)
        first = new.spec.launch.first_step
        assert new in left
        for gone in (job for job in before if job not in left):
            assert not gone.is_protected
            assert gone.diverged == new.diverged or gone.spec.launch != new.spec.launch
            if gone.spec.launch != new.spec.launch:
                assert None not in (first, gone.spec.step)
                assert gone.spec.launch.first_step < first >= gone.spec.step
        own = [job for job in submitted(history) if job.spec.launch == new.spec.launch]
        healthy = [job for job in own[: own.index(new) + 1] if not job.diverged]
        assert all(job in left for job in healthy[-policy.keep_last :])


@settings(derandomize=True, deadline=None, database=None)
@given(launches, policies)
def test_true_resumes_leave_what_one_launch_would(history, policy):
    starts = [sum(len(jobs) for _, jobs in history[:count]) for count in range(len(history))]
    jobs = list(
        submitted([(start, jobs) for start, (_, jobs) in zip(starts, history, strict=True)])
    )
    left = []
    for job in jobs:
        left = kept([*left, job], policy)
    replace = msgspec.structs.replace
    as_one = [replace(job, spec=replace(job.spec, launch=Launch("one", 0))) for job in jobs]
    assert [job.id for job in left] == [job.id for job in kept(as_one, policy)]
