"""The order of a run's jobs, whatever the clocks show."""

import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offramp_service.db import database
from offramp_service.runs.order import between

DAY = 86_400


def order(service):
    return [job.spec.step for job in service.jobs()]


@pytest.mark.parametrize("as_released", [False, True], ids=["current", "released"])
@pytest.mark.parametrize(("first", "second"), [(DAY, 0), (0, -600), (-600, -DAY), (DAY, 600)])
def test_later_jobs_replace_earlier_ones_whatever_their_clocks(service, as_released, first, second):
    for step, ahead in enumerate([first] * 2 + [second] * 3):
        launch = None if as_released else {"id": str(ahead), "first_step": step // 2 and 2}
        fields = {"policy": {"keep_last": 2}, "launch": launch}
        service.export(step, at=time.time() + ahead, age=0.001, **fields)
    assert (service.steps(), service.pointer("latest").spec.step) == ([3, 4], 4)


def test_without_an_age_a_time_in_the_future_counts_as_now(service):
    service.submit(0, at=time.time() + DAY)
    job = service.submit(1)
    assert order(service) == [0, 1]
    assert job.order_time.seconds <= time.time()


@pytest.mark.parametrize("ahead", [0, DAY, -DAY])
def test_a_snapshot_that_waited_takes_its_true_place(service, ahead):
    for step, age, skew in [(0, 3000, 0), (2, 1000, 0), (1, 2000, ahead)]:
        service.submit(step, at=time.time() - age + skew, age=age, launch={"id": str(step)})
    assert order(service) == [0, 1, 2]


@pytest.mark.parametrize("launch", [{"id": "one"}, None], ids=["current", "released"])
def test_a_slow_request_does_not_swap_the_jobs_of_one_trainer(service, launch):
    began = time.time() + DAY
    # The age is measured before the request, which then takes up to 25 s.
    for step, delay in [(0, 25), (3, 0), (1, 10), (4, 20), (2, 0)]:
        service.submit(step, at=began + step / 100, age=100 - delay, launch=launch)
    assert order(service) == [0, 1, 2, 3, 4]


def test_a_slow_request_does_not_put_a_launch_behind_its_resumption(service):
    began = time.time() - DAY
    service.submit(0, at=began, age=100, launch={"id": "first"})
    service.submit(1, at=began + 1, age=99 - 25, launch={"id": "first"})
    service.submit(2, at=began + 10, age=90, launch={"id": "resumed"})
    assert order(service) == [0, 1, 2]


def test_a_right_clock_is_believed_to_the_microsecond(service):
    job = service.submit(0, at=time.time() - 100, age=100)
    assert job.order_time == job.spec.submit_time


def test_setting_back_the_server_s_clock_keeps_the_order(service, monkeypatch):
    service.submit(0, age=0.001, launch={"id": "first"})
    monkeypatch.setattr(database, "time", SimpleNamespace(time=lambda: time.time() - 600))
    service.submit(1, age=0.001, launch={"id": "second"})
    assert order(service) == [0, 1]


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**4), st.integers(0, 10**4), st.integers(2, 10**4))
def test_a_place_lies_strictly_between_its_neighbours(micros, before, gap):
    assert before < between(micros, before, before + gap) < before + gap
