import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_service.db.model import Job, Policy, Spec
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
