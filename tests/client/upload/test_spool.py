"""The spool's locking. Threads stand for processes, since each takes locks of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from offramp.upload.spool import LOST, Spool
from offramp.upload.spool.record import Phase
from offramp.upload.submission import Submission

TICKET = Submission("job", "127.0.0.1:1", "run", 0)


@pytest.fixture
def spool(tmp_path):
    return Spool(tmp_path)


def contents(spool):
    return [f"{path.parent.name}/{path.name}" for path in spool.folder.glob("v1/*/*")]


def test_sweeps_never_disturb_an_entry_that_is_coming_or_going(spool):
    done = threading.Event()

    def sweep():
        while not done.is_set():
            spool.sweep()

    with ThreadPoolExecutor(2) as pool:
        sweeps = [pool.submit(sweep) for _ in range(2)]
        try:
            for _ in range(200):
                registration = spool.register()
                with spool.admit(TICKET, registration.path.name) as entry:
                    entry.write_data(memoryview(b"weights"))
                assert not spool.is_abandoned(spool.get(TICKET))
                with spool.admit(TICKET, registration.path.name) as entry:
                    entry.update(phase=Phase.WAITING)
                    assert entry.data.read_bytes() == b"weights"
                    entry.remove()
                registration.delete()
        finally:
            done.set()
    assert [each.exception() for each in sweeps] == [None, None]
    assert contents(spool) == []


def test_a_folder_whose_record_was_never_written_is_swept(spool):
    spool.data(TICKET).parent.mkdir(parents=True)
    spool.data(TICKET).touch()
    spool.sweep()
    assert contents(spool) == []


def test_a_snapshot_that_arrives_after_all_is_not_remembered_as_lost(spool):
    spool.admit(TICKET, "could-not-register").release()
    spool.sweep()
    assert spool.get(TICKET).outcome == LOST

    spool.admit(TICKET, "could-not-register").remove()
    assert spool.get(TICKET) is None
