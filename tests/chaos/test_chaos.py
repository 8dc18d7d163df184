import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from offramp.v1 import export_pb2 as pb
from tests.chaos import audit
from tests.chaos.cluster import ROOT, Life
from tests.chaos.witness import Witness
from tests.support import program, release


@pytest.mark.timeout(1200)
def test_nothing_is_lost_or_leaked_when_every_kind_of_fault_strikes():
    for name in ("minio", "postgres", "initdb"):
        program(name)
    release.archive()
    with subprocess.Popen([sys.executable, "-m", "tests.chaos", "--jobs", "10"], cwd=ROOT) as run:
        try:
            assert run.wait() == 0
        finally:
            run.terminate()


def job(job_id, state=pb.JOB_STATE_SUCCEEDED):
    return pb.Job(id=job_id, spec=pb.JobSpec(run="seat-0", name="1"), state=state)


@pytest.mark.parametrize(
    ("on_server", "secured", "life", "complaint"),
    [
        ([job("b"), job("a")], set(), Life(), "became 2 jobs"),
        ([job("a", pb.JOB_STATE_FAILED)], set(), Life(), "FAILED"),
        ([], set(), Life(trainer_killed=True), "never reached"),
        ([], {"a"}, Life(trainer_killed=True, uploader_killed=True), "is gone"),
    ],
)
def test_the_audit_notices_a_doubled_a_failed_and_a_lost_job(on_server, secured, life, complaint):
    trainer = SimpleNamespace(run="seat-0", submitted=lambda: {1: "a"}, life_at=lambda serial: life)
    (problem,) = audit.jobs(SimpleNamespace(trainers=[trainer], restores=[]), on_server, secured)
    assert complaint in problem


@pytest.mark.parametrize(
    ("policy", "series_of_the_newer", "protected", "problems"),
    [
        ({"keep_last": 1}, 0, set(), 0),
        ({"keep_last": 2}, 0, set(), 1),
        ({}, 0, set(), 1),
        ({"keep_last": 1}, 1, set(), 1),
        ({"keep_last": 1}, 0, {"a"}, 1),
    ],
)
def test_the_witness_notices_an_export_that_went_too_soon(
    policy, series_of_the_newer, protected, problems
):
    lives = {1: Life(policy=policy), 2: Life(policy=policy, series=series_of_the_newer)}
    cluster = SimpleNamespace(
        trainers=[SimpleNamespace(life_at=lives.get)],
        objects=lambda prefix: ["runs/seat-0/step-00000002_2_b.1/manifest.json"],
        protected=protected,
    )
    witness = Witness(cluster)
    witness.saw(job("a"))
    for _ in range(3):
        witness.look()
    assert len(witness.problems) == problems


def test_the_audit_notices_a_descriptor_leaked_for_each_job():
    before, after = Counter({("API", "socket"): 15}), Counter({("API", "socket"): 215})
    assert list(audit.descriptors(before, after))
