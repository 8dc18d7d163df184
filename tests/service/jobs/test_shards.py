import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from offramp.v1 import export_pb2 as pb
from tests.support.protocol import refused, shard, tensor_bytes


class Sharded:
    """A job whose ranks send their parts one by one."""

    def __init__(self, api, run, world_size):
        self.api, self.run, self.world_size = api, run, world_size
        self.id = secrets.token_hex(8)
        self.whole = secrets.token_bytes(16 * world_size)

    def send(self, rank, launch="first", skip_reason="", **spec):
        fields = {"rank": rank, "world_size": self.world_size, "nonce": f"{launch}-{rank}"}
        files = {} if skip_reason else shard(self.whole, rank, self.world_size)
        fields["skip_reason"] = skip_reason
        return self.api.submit(self.run, files, job_id=self.id, shard=fields, **spec)

    def assert_exported(self):
        assert self.api.wait(self.id).state == pb.JOB_STATE_SUCCEEDED
        assert tensor_bytes(self.api.read(self.id)) == self.whole


@pytest.fixture
def sharded(api, run_name):
    return lambda world_size: Sharded(api, run_name, world_size)


def test_a_job_is_pending_until_its_last_part_and_rank_0_describes_it(api, run_name, sharded):
    job = sharded(3)
    first = job.send(2, metrics={"loss": 2}, at=200, policy={"monitor": "other"})
    assert (first.state, first.stage) == (pb.JOB_STATE_PENDING, "upload")
    job.send(0, metrics={"loss": 0}, at=100, policy={"monitor": "loss"})
    assert job.send(1, metrics={"loss": 1}, at=300).state == pb.JOB_STATE_QUEUED
    job.assert_exported()
    spec = api.job(f"{run_name}@best").spec
    assert (spec.metrics["loss"], spec.submit_time.seconds) == (0, 100)


def test_ranks_that_arrive_together_and_twice_make_one_attempt(api, sharded):
    job = sharded(8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(job.send, [*range(8), *range(8)]))
    job.assert_exported()
    assert api.job(job.id).attempts == 1


def test_the_deadline_names_the_missing_ranks_and_late_parts_queue_the_job(api, sharded):
    job = sharded(8)
    job.send(0)
    job.send(2)
    failed = api.wait(job.id)
    assert (failed.state, failed.error.code) == (pb.JOB_STATE_FAILED, "missing_ranks")
    assert "ranks 1, 3-7 of 8" in failed.error.message
    with refused("FAILED_PRECONDITION", "2 of its 8 parts"):
        api.RetryJob(job=job.id)
    assert job.send(1).state == pb.JOB_STATE_PENDING
    for rank in range(3, 8):
        job.send(rank)
    job.assert_exported()


def test_a_rank_with_a_new_nonce_is_never_combined_with_the_old_parts(api, sharded):
    job = sharded(2)
    job.send(0)
    assert job.send(0, "second").error.code == "mixed_launches"
    last = job.send(1, "second")
    assert (last.state, last.attempts) == (pb.JOB_STATE_FAILED, 0)
    with refused("FAILED_PRECONDITION", "no longer kept"):
        api.RetryJob(job=job.id)


def test_a_restart_is_noticed_even_if_no_rank_sends_twice(sharded):
    before, split, after = sharded(2), sharded(2), sharded(2)
    before.send(0)
    before.send(1)
    split.send(0)
    assert split.send(1, "second").error.code == "mixed_launches"
    after.send(0, "second")
    after.send(1, "second")
    before.assert_exported()
    after.assert_exported()


def test_a_whole_job_is_not_touched_by_a_later_launch(sharded):
    job = sharded(2)
    job.send(0)
    job.send(1)
    with refused("ALREADY_EXISTS"):
        job.send(0, "second")
    job.assert_exported()


def test_ranks_must_agree_on_the_world_size(sharded):
    job = sharded(2)
    job.send(0)
    job.world_size = 4
    with refused("ALREADY_EXISTS"):
        job.send(1)


@pytest.mark.parametrize("skip_first", [True, False])
def test_a_part_that_will_never_come_skips_the_job(api, sharded, skip_first):
    job = sharded(2)
    steps = [lambda: job.send(0), lambda: job.send(1, skip_reason="The spool was full.")]
    for step in reversed(steps) if skip_first else steps:
        step()
    skipped = api.job(job.id)
    assert skipped.state == pb.JOB_STATE_SKIPPED
    assert skipped.error.message == "Rank 1: The spool was full."


def test_a_skip_of_a_part_that_did_arrive_is_ignored(sharded):
    job = sharded(2)
    job.send(0)
    job.send(0, skip_reason="Evicted before the answer came.")
    job.send(1)
    job.assert_exported()


def test_late_parts_leave_a_cancelled_job_cancelled_but_ready_for_a_retry(api, sharded):
    job = sharded(2)
    job.send(0)
    api.CancelJob(job=job.id)
    assert job.send(1).state == pb.JOB_STATE_CANCELLED
    api.RetryJob(job=job.id)
    job.assert_exported()
