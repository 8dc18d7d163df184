"""Which pool of workers gets a job."""

import msgspec
import pytest

from offramp.snapshot.format.description import Captured, Description, Factory
from offramp.snapshot.options import Options
from offramp_service.db import records, schema
from offramp_service.jobs import lifecycle, pools, workers
from offramp_service.jobs.pools import Needs, Pool

OWN = Pool("3.11", ("onnx",), {"torch": "2.13.0+cpu", "timm": "1.0"}, ("torch",))


def like_own(**changes):
    return msgspec.structs.replace(OWN, **changes)


def staff(tx, *staffed):
    for pool in staffed:
        pools.announce(tx, pool)
        workers.beat(tx, workers.Identity(pool.name, "host", 1, 60, {}, pool.name))


@pytest.mark.parametrize(
    ("needs", "better"),
    [
        (Needs(python="3.12"), like_own(python="3.12", packages={})),
        (Needs(formats=("onnx", "pt2")), like_own(formats=("onnx", "pt2"))),
        (Needs(factory="lab:net"), like_own(allowed_factories=("lab:*",))),
        (Needs(packages={"peft": "1"}), like_own(allowed_packages=("pef*",))),
        (Needs(packages={"timm": "2.0"}), like_own(packages={"timm": "2.0"})),
        (Needs(packages={"torch": "2.14.1"}), like_own(packages={"torch": "2.14.1+cu130"})),
    ],
)
def test_a_job_moves_only_to_a_pool_that_fits_it_better(backend, needs, better):
    with backend.database.read() as tx:
        staff(tx, OWN, better, like_own(fixed_packages=()))
        assert pools.route(tx, needs, OWN) == pools.route(tx, needs, better) == (better, False)
        assert pools.route(tx, Needs(), OWN) == (OWN, False)


def test_a_pool_without_workers_is_awaited_only_if_no_other_will_do(backend):
    away = like_own(python="3.12", packages={"timm": "2.0"})
    with backend.database.write() as tx:
        pools.announce(tx, away)
        assert pools.route(tx, Needs(packages={"timm": "2.0"}), OWN) == (OWN, False)
        assert pools.route(tx, Needs(python="3.12"), OWN) == (away, True)
        tx.execute(schema.pools.update().values(seen_time=tx.now - pools.AWAITED_SECONDS))
        assert pools.route(tx, Needs(python="3.12"), OWN) == (OWN, False)


@pytest.mark.parametrize("is_absent", [False, True])
def test_no_job_stays_in_the_queue_of_a_pool_that_has_gone(service, is_absent):
    service.submit(1)
    _, job = service.claim()
    with service.backend.database.write() as tx:
        pools.announce(tx, OWN)
        job = lifecycle.pass_on(tx, job, pools.Route(OWN, is_absent))
        assert (job.attempts, pools.stranded(tx)) == (0, [] if is_absent else [job])
        pools.forget_all(tx)
        assert pools.stranded(tx) == [job]


def test_a_ticket_is_not_traded_to_a_job_of_another_pool(service):
    older, newer = service.submit(1), service.submit(2)
    claim, job = service.claim()
    assert job.id == newer.id
    with service.backend.database.write() as tx:
        lifecycle.pass_on(tx, claim.held(tx), pools.Route(OWN, False))
        ticket = records.resolve(tx, older.id).ticket
        assert lifecycle.claim(tx, ticket, "worker").id == older.id


def test_what_a_job_needs_is_read_from_any_description():
    versions = {"python": "3.12.4", "offramp": "1", "torch_geometric": "2.8+pt"}
    first_release = Description(1, Captured(), versions=versions)
    named = Description(9, Factory("lab:net"), Options(formats=("new",)), packages={"lab": "1"})
    weights = Description(1, Captured(), Options(formats=()), versions=versions)

    assert Needs.of(first_release.encode()) == Needs("3.12", packages={"torch-geometric": "2.8"})
    assert Needs.of(named.encode()) == Needs("", ("new",), "lab:net", {"lab": "1"})
    assert Needs.of(weights.encode()) == Needs.of(b"{") == Needs()
