"""An uploader with a backlog: what its budget keeps, and what each further snapshot costs it."""

import math
import os
import random
import shutil
import socket
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from offramp.errors import ServerUnavailable
from offramp.remote.connection import Connection
from offramp.snapshot.format.description import Extent
from offramp.upload import messages
from offramp.upload.buffers import Arena
from offramp.upload.eviction import Expendable
from offramp.upload.spool import Spool
from offramp.upload.spool.record import Chunk, Phase, Record
from offramp.upload.submission import Policy, Submission
from offramp.upload.uploader.__main__ import Uploader
from offramp.v1 import export_pb2 as pb

ADDRESS = "127.0.0.1:1"
SIZE = 10
BEST_3 = Policy("loss", keep_best=3)


def submission(step, loss=0.0, run="run", policy=BEST_3, **fields):
    files, metrics = {"weights.safetensors": Extent(0, SIZE)}, {"loss": loss}
    job_id = f"{run}-{step}"
    return Submission(job_id, ADDRESS, run, step, "", step, metrics, policy, None, files, **fields)


@pytest.fixture(autouse=True)
def remote(monkeypatch):
    """In place of the server: it is away until `remote.steps` is a list, and then fills that."""

    def call(connection, method, request, timeout=None):
        if call.steps is None or method == "GetJob":
            raise ServerUnavailable("It is away.")
        if method == "CreateJob":
            call.steps.append(request.spec.step)
            return pb.CreateJobResponse(job=pb.Job(id=request.job_id))
        return getattr(pb, f"{method}Response")()

    call.steps = None
    monkeypatch.setattr(Connection, "call", call)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return call


@pytest.fixture
def start():
    """`start(folder, room)` gives an uploader with room for that many snapshots, and no threads."""
    ours, theirs = socket.socketpair()
    theirs.close()

    def start(folder, room):
        setup = messages.Setup(ADDRESS, None, str(folder), room * SIZE, 0)
        return Uploader(setup, link, arena.descriptor)

    with closing(Arena()) as arena, closing(messages.Link(ours)) as link:
        arena.allocate(SIZE)
        yield start


def offer(uploader, submission):
    uploader.intake.accept(messages.Offer(submission))
    uploader.intake.take_next()
    uploader.sender.take_turn()


def steps(folder):
    return [record.submission.step for record in Spool(folder).records()]


def leave_in(folder, submissions):
    """Write entries as any other process of the spool's first version does."""
    for each in submissions:
        entry = folder / "v1" / "live" / each.key
        entry.mkdir(parents=True)
        chunks = {"weights.safetensors": [Chunk("0" * 64, 0, SIZE)]}
        (entry / "record").write_bytes(msgspec.msgpack.encode(Record(each, Phase.WAITING, chunks)))
        for name in ("lock", "data"):
            os.link(entry / "record", entry / name)  # It is quicker than a new file.


def operations(action, monkeypatch):
    """How many functions an action calls, built-in ones too, plus how many files it lists."""
    count, listdir = 0, os.listdir

    def tally(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    def counting_listdir(folder):
        nonlocal count
        count += len(names := listdir(folder))
        return names

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", counting_listdir)
        sys.setprofile(tally)
        try:
            action()
        finally:
            sys.setprofile(None)
    return count


@pytest.fixture
def quick_folder(tmp_path):
    """In memory if there is room: a disk can take a minute to make and remove 10,000 entries."""
    memory = Path("/dev/shm")
    has_room = memory.is_dir() and shutil.disk_usage(memory).free > 2**28
    with tempfile.TemporaryDirectory(dir=memory if has_room else tmp_path) as folder:
        yield Path(folder)


def test_the_work_for_a_snapshot_does_not_grow_with_the_backlog(
    start, remote, quick_folder, monkeypatch
):
    more = 170  # Enough for the index to go once round the larger spool.

    def costs(backlog):
        folder, losses = quick_folder / str(backlog), random.Random(0)
        made = [submission(step, losses.random(), keep_local=2) for step in range(backlog + more)]
        old, new = made[:backlog], made[backlog:]
        leave_in(folder, old)
        remote.steps = None
        uploader = start(folder, room=backlog)
        uploader.sender.take_turn()
        spooling = operations(lambda: [offer(uploader, each) for each in new], monkeypatch)
        assert len(Spool(folder).keys()) == backlog

        remote.steps = []
        sending = operations(lambda: [uploader.sender.take_turn() for _ in new], monkeypatch)
        assert len(remote.steps) == more
        return spooling, sending

    for few, many in zip(costs(400), costs(10_000), strict=True):
        assert many < 1.1 * few


def test_the_best_and_the_newest_overtake_a_backlog_once(start, remote, tmp_path):
    uploader = start(tmp_path, room=100)
    for step in range(20):
        offer(uploader, submission(step, abs(step - 7)))
    remote.steps = []
    for _ in range(4):
        uploader.sender.take_turn()
    offer(uploader, submission(20, 9))
    uploader.sender.take_turn()
    assert remote.steps == [7, 19, 0, 1, 20, 2]


@pytest.mark.parametrize(("mode", "kept"), [("min", [1, 3, 5, 8]), ("max", [0, 2, 4, 8])])
def test_the_budget_keeps_as_many_of_the_best_as_the_policy(start, tmp_path, mode, kept):
    uploader, policy = start(tmp_path, room=2), Policy("loss", mode, keep_best=3)
    for step, loss in enumerate([9, 1, 8, 2, 7, 3, math.nan, 5, 6]):
        offer(uploader, submission(step, loss, policy=policy))
    assert steps(tmp_path) == kept


def test_a_launch_with_another_policy_does_not_cost_a_run_its_best(start, tmp_path):
    uploader = start(tmp_path, room=1)
    for step, loss in enumerate([1, 2, 3, 9, 8]):
        offer(uploader, submission(step, loss))
    for step in (5, 6):
        offer(uploader, submission(step, policy=Policy(keep_last=1)))
    assert steps(tmp_path) == [0, 1, 2, 4, 6]


def test_uploaders_that_share_a_spool_share_a_runs_budget_and_its_work(start, remote, tmp_path):
    uploaders = [start(tmp_path, room=100) for _ in range(3)]
    for step in range(180):
        offer(uploaders[step % 3], submission(step, policy=Policy()))
        assert len(Spool(tmp_path).keys()) <= 100 + 2 * len(uploaders)
    left = steps(tmp_path)
    assert left == list(range(180 - len(left), 180))

    remote.steps = []
    for _ in left:
        for uploader in uploaders:
            uploader.sender.take_turn()
    assert (sorted(remote.steps), steps(tmp_path)) == (left, [])
    assert all(uploader.sender.is_idle for uploader in uploaders)


def test_a_copy_of_an_entry_under_another_name_is_passed_over(start, remote, tmp_path):
    leave_in(tmp_path, [submission(0), submission(1)])
    (tmp_path / "v1/live/run-0.0").rename(tmp_path / "v1/live/backup")
    uploader, remote.steps = start(tmp_path, room=5), []
    uploader.sender.take_turn()
    assert (remote.steps, uploader.sender.is_idle) == ([1], True)


def test_expendable_agrees_with_sorting_afresh_after_any_changes():
    chance, expendable, held = random.Random(0), Expendable(), []
    for step in range(500):
        if held and chance.random() < 0.45:
            expendable.remove(held.pop(chance.randrange(len(held))))
        else:
            loss, run = chance.choice([math.nan, 1, 2, 3, 4]), chance.choice("ab")
            held.append(submission(chance.randrange(1000) * 1000 + step, loss, run))
            expendable.add(held[-1])
        held.sort(key=lambda each: each.submitted_ns)
        kept = []
        for run in "ab":
            series = [each for each in held if each.run == run]
            ranked = [each for each in series if not math.isnan(each.metrics["loss"])]
            kept += series[-1:] + sorted(ranked, key=lambda each: each.metrics["loss"])[:3]
        keys = {each.key for each in kept}
        assert list(expendable.keys) == [each.key for each in held if each.key not in keys]
