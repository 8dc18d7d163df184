"""Pins and aliases, and what becomes of the jobs that lose them."""

import time
from datetime import UTC

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from offramp_service.db import records
from offramp_service.runs import aliases
from tests.service.inprocess import RUN

WEEK = 7 * 24 * 3600
LAUNCH = {"policy": {"keep_last": 1}, "launch": {"id": "one", "first_step": 0}}


def promoted(service, step):
    job = service.export(step, **LAUNCH)
    service.call("SetAlias", job=job.id, alias="production")
    return job.id


def wait_a_week(service):
    with service.backend.database.write() as tx:
        for job in records.select(tx):
            if job.kept_until:
                records.update(tx, job, kept_until=job.kept_until - WEEK)
    service.sweep()


def test_the_previous_holder_stays_and_the_one_before_gets_a_week(service):
    first, second, _ = (promoted(service, step) for step in range(3))
    service.export(3, **LAUNCH)
    assert service.steps() == [0, 1, 2, 3]
    assert service.job(second).previous_aliases == ["production"]
    status = service.job(first)
    assert status.kept_until.seconds == pytest.approx(time.time() + WEEK, abs=60)
    assert f"until {status.kept_until.ToDatetime(UTC):%Y-%m-%d}" in status.warnings[0]
    assert not service.call("PruneRun", run=RUN).job_ids

    wait_a_week(service)
    assert service.steps() == [1, 2, 3]
    assert not list(service.storage.glob("runs/*/released/*"))


@pytest.mark.parametrize("mark", ["pin", "alias"])
def test_a_mark_that_is_removed_by_mistake_can_be_put_back(service, mark):
    job = service.export(0, **LAUNCH).id
    put, remove = {
        "pin": (("PinJob", {"job": job, "pinned": True}), ("PinJob", {"job": job})),
        "alias": (
            ("SetAlias", {"job": job, "alias": "a"}),
            ("DeleteAlias", {"run": RUN, "alias": "a"}),
        ),
    }[mark]
    for step, (method, fields) in enumerate((put, remove, put), 1):
        service.call(method, **fields)
        service.export(step, **LAUNCH)
    wait_a_week(service)
    assert (service.steps(), service.job(job).HasField("kept_until")) == ([0, 3], False)


@pytest.mark.parametrize("accident", ["restore", "lose_database"])
def test_both_protections_outlive_the_database(service, accident):
    promoted(service, 0)
    service.back_up()
    jobs = [promoted(service, step) for step in (1, 2, 3)]
    getattr(service, accident)()
    service.export(4, **LAUNCH)
    assert service.steps() == [0, 1, 2, 3, 4]
    wait_a_week(service)
    assert (service.steps(), service.pointer("production").id) == ([2, 3, 4], jobs[2])


def test_a_previous_holder_can_be_deleted_by_hand(service):
    first, _ = promoted(service, 0), promoted(service, 1)
    service.call("DeleteJob", job=first)
    service.sweep()
    assert (service.steps(), list(service.storage.glob("runs/*/previous/*"))) == ([1], [])


class _Undo(Exception):
    pass


moves = st.lists(st.tuples(st.sampled_from("ab"), st.none() | st.integers(0, 3)), max_size=10)


def test_however_aliases_move_their_last_two_holders_stay_and_no_other_goes_at_once(service):
    ids = [job.id for job in service.launch([1] * 4)]

    @settings(derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(moves)
    def check(moves):
        holders, ever = {"a": [], "b": []}, set()
        with pytest.raises(_Undo), service.backend.database.write() as tx:  # noqa: PT012
            for alias, index in moves:
                if index is not None:
                    aliases.give(tx, records.find(tx, ids[index]), alias, "", "")
                    holders[alias] += [] if holders[alias][-1:] == [index] else [index]
                    ever.add(index)
                elif holders[alias]:
                    aliases.delete(tx, RUN, alias)
                    holders[alias] = []
            for index, job in enumerate(records.find(tx, each) for each in ids):
                assert job.is_marked == any(index in each[-2:] for each in holders.values())
                assert job.is_protected == (index in ever)
            raise _Undo

    check()
