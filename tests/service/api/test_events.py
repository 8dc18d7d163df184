"""Events, from the stream to the client's iterator."""

from itertools import islice

import pytest

from offramp import Client, RequestRejected
from offramp_service.db import events, records, schema
from tests.support import eventually
from tests.support.protocol import refused


def brief(events, count):
    return [(e.type, e.alias, e.job and e.job.step) for e in islice(events, count)]


def client_of(server):
    return Client(server.address, token=server.token)


def test_outcomes_and_moves_come_in_order(either_server, api, run_name):
    stream = client_of(either_server).events(run_name)
    api.export(f"{run_name}-other")
    api.export(run_name, dry_run=True)
    first, _ = (
        api.export(run_name, step=step, metrics={"loss": step}, policy={"monitor": "loss"})
        for step in (1, 2)
    )
    api.wait(api.submit(run_name, {"snapshot.json": b"{"}, step=3).id)
    api.PinJob(job=first.id, pinned=True)
    api.SetAlias(job=first.id, alias="production")
    api.DeleteAlias(run=run_name, alias="production")

    assert brief(stream, 7) == [
        ("job.succeeded", None, 1),
        ("alias.moved", "latest", 1),
        ("alias.moved", "best", 1),
        ("job.succeeded", None, 2),
        ("alias.moved", "latest", 2),
        ("job.failed", None, 3),
        ("alias.moved", "production", 1),
    ]
    removal = next(stream)
    assert (removal.job, removal.previous_job_id) == (None, first.id)


def test_none_is_missed_or_repeated_across_a_restart(start_server, connect):
    server = start_server()
    stream, api = client_of(server).events(), connect(server)
    api.export("run", step=1)
    cursor = next(stream).cursor
    server.kill()
    server.start()
    api.export("run", step=2)
    server.restart()
    rest = [("alias.moved", "latest", 1), ("job.succeeded", None, 2), ("alias.moved", "latest", 2)]

    assert brief(stream, 3) == brief(client_of(server).events(after=cursor), 3) == rest


def test_a_cursor_past_which_events_were_dropped_is_refused(start_server, connect):
    server = start_server("--event-seconds", 0.1)
    api = connect(server)
    before = next(api.WatchEvents()).cursor
    api.export("run")
    eventually(lambda: not next(api.WatchEvents(cursor="oldest")).events)

    with pytest.raises(RequestRejected, match="no longer kept"):
        client_of(server).events(after=before)
    with refused("INVALID_ARGUMENT"):
        next(api.WatchEvents(cursor="9" * 30))
    assert next(api.WatchEvents(cursor=next(api.WatchEvents()).cursor))


def test_a_cursor_from_before_a_restore_is_refused(service):
    service.back_up()
    service.export(1)
    with service.backend.database.read() as tx:
        cursor = events.newest(tx)
    service.restore()
    service.export(2)
    with service.backend.database.read() as tx:
        assert events.newest(tx).sequence >= cursor.sequence
        with pytest.raises(Exception, match="restored"):
            events.check(tx, cursor)


def test_a_change_that_is_rolled_back_leaves_no_event(service):
    job = service.submit(1)

    def cancel_and_fail():
        with service.backend.database.write() as tx:
            service.backend.lifecycle.cancel(tx, records.resolve(tx, job.id))
            assert tx.execute(schema.events.select()).all()
            raise KeyError

    with pytest.raises(KeyError):
        cancel_and_fail()
    with service.backend.database.read() as tx:
        assert not tx.execute(schema.events.select()).all()
