"""Promotion, an alias's history and rollback, with jobs that end in an order of the test's own."""

import itertools
import math
import time

import pytest
from msgspec.structs import replace

from offramp.v1 import export_pb2 as pb
from offramp_export.manifest import metrics
from offramp_service.base.errors import Invalid, WrongState
from offramp_service.db import events, schema
from tests.service.inprocess import RUN, Service

RULE = {"alias": "live", "metric": "hits", "format": "onnx", "max_drop": 0.01, "mode": pb.MODE_MAX}


def start(service, step, **spec):
    service.submit(step, **{"promotion": RULE} | spec)
    return service.claim()


def finish(service, claimed, own, models=None, *, on="set", **changes):
    claim, job = claimed
    scores = {"pytorch": metrics({"hits": own if models is None else models})}
    scores["onnx"] = metrics({"hits": own})
    result = replace(service.attempt(claim, job), **{"scores": scores, "evaluation": on} | changes)
    with service.backend.database.write() as tx:
        service.backend.lifecycle.finish(tx, claim.held(tx), result)
    service.sweep()
    return next(each for each in service.jobs(include_removed=True) if each.id == job.id)


def scored(service, step, *scores, policy=None, **changes):
    return finish(service, start(service, step, policy=policy), *scores, **changes)


def holder(service):
    return service.pointer("live").spec.step


def history(service):
    moves = service.call("ListAliasMoves", run=RUN, alias="live").moves
    return [(each.kind, each.step) for each in moves]


def roll_back(service, **fields):
    return service.call("RollBackAlias", run=RUN, alias="live", **fields).job.spec.step


@pytest.mark.parametrize("order", itertools.permutations(range(3)))
def test_the_best_and_then_the_latest_wins_in_any_order(tmp_path, order):
    (service := Service(tmp_path)).start()
    claims = [start(service, step) for step in range(3)]
    for step in order:
        finish(service, claims[step], (0.9, 0.9, 0.8)[step])
    assert holder(service) == 1
    service.stop()


@pytest.mark.parametrize(
    ("scores", "changes", "reason"),
    [
        ((0.93, 0.95), {}, "worse by more than 0.01"),
        ((0.85, 0.85), {}, "That job is better"),
        ((0.99, 0.99), {"on": "another"}, "scored on another set"),
        ((math.nan, 0.99), {}, "not finite"),
        ((math.inf, 0.99), {}, "not finite"),
        ((0.99, 0.99), {"diverged": True}, "diverged"),
        ((0.99, 0.99), {"scores": {"pytorch": {"hits": 1.0}}}, "no score for hits of onnx"),
    ],
)
def test_a_job_that_is_declined_says_why_and_leaves_the_alias(service, scores, changes, reason):
    assert scored(service, 1, 0.89, 0.9).decision.moved  # The drop is the very limit.
    decision = scored(service, 2, *scores, **changes).decision

    assert (decision.moved, reason in decision.reason, holder(service)) == (False, True, 1)
    with service.backend.database.read() as tx:
        changes = [each.change for each in events.between(tx, 0, 100, limit=100)]
    (declined,) = (each for each in changes if each.type == "promotion.declined")
    assert (declined.reason, declined.alias) == (decision.reason, "")


def test_a_lower_score_can_be_the_better_one(service):
    for step, scores in enumerate([(2.0, 2.0), (1.0, 0.5), (1.5, 1.6), (1.7, 1.7)]):
        finish(service, start(service, step, promotion=RULE | {"mode": pb.MODE_MIN}), *scores)
    assert history(service) == [("promotion", 0), ("promotion", 2)]
    with pytest.raises(Invalid, match="mode"):
        service.submit(9, promotion=RULE | {"mode": pb.MODE_UNSPECIFIED})


def test_a_job_is_promoted_before_retention_could_remove_it(service):
    policy = {"keep_last": 1, "skip_superseded": True}
    late = start(service, 1, policy=policy)
    scored(service, 2, 0.5, policy=policy)
    finish(service, late, 0.9)
    assert (holder(service), service.steps()) == (1, [1, 2])


def test_rollback_walks_a_history_that_outlives_the_database(service):
    jobs = [scored(service, step, step / 10) for step in range(4)]
    assert [roll_back(service, job_id=jobs[3].id, reason="slow") for _ in range(2)] == [2, 2]
    before = service.call("ListAliasMoves", run=RUN, alias="live")

    service.lose_database()
    assert service.call("ListAliasMoves", run=RUN, alias="live") == before
    assert (before.moves[-1].reason, before.moves[-1].by[:6]) == ("slow", "token ")
    assert list(service.job(jobs[1].id).previous_aliases) == ["live"]
    with pytest.raises(WrongState, match="meanwhile moved"):
        roll_back(service, job_id=jobs[0].id)
    assert [roll_back(service), roll_back(service)] == [1, 0]
    with pytest.raises(WrongState, match="no holder before"):
        roll_back(service)


def test_an_older_backup_learns_the_moves_since(service):
    scored(service, 1, 0.1)
    service.back_up()
    scored(service, 2, 0.2)
    roll_back(service)
    service.restore()
    assert history(service) == [("promotion", 1), ("promotion", 2), ("rollback", 1)]


def test_a_job_that_was_under_way_does_not_undo_a_rollback(service):
    scored(service, 1, 0.1)
    scored(service, 2, 0.2)
    under_way = start(service, 3)
    time.sleep(0.01)
    roll_back(service)
    assert "since this was submitted" in finish(service, under_way, 0.3).decision.reason
    time.sleep(0.01)
    assert scored(service, 4, 0.4).decision.moved


def test_rollback_passes_over_no_holder_that_is_gone(service):
    jobs = [scored(service, step, step / 10) for step in range(3)]
    service.call("DeleteJob", job=jobs[1].id)
    with pytest.raises(WrongState, match=f"{jobs[1].id} had .* is gone"):
        roll_back(service)
    assert holder(service) == 2


def test_an_alias_of_an_earlier_release_can_be_rolled_back(service):
    for step in (1, 2):
        service.call("SetAlias", job=service.export(step).id, alias="live")
    with service.backend.database.write() as tx:
        tx.execute(schema.pointers.update().values(history=None))
    assert roll_back(service) == 1
