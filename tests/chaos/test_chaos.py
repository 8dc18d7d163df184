import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from offramp.v1 import export_pb2 as pb
from tests.chaos import audit
from tests.chaos.cluster import ROOT, Life
from tests.support import program


@pytest.mark.timeout(1200)
def test_nothing_is_lost_or_leaked_when_every_kind_of_fault_strikes():
    for name in ("minio", "postgres", "initdb"):
        program(name)
    with subprocess.Popen([sys.executable, "-m", "tests.chaos", "--jobs", "10"], cwd=ROOT) as run:
        try:
            assert run.wait() == 0
        finally:
            run.terminate()


def job(job_id, state=pb.JOB_STATE_SUCCEEDED):
    return pb.Job(id=job_id, spec=pb.JobSpec(run="seat-0", step=1), state=state)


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
    trainer = SimpleNamespace(run="seat-0", submitted=lambda: {1: "a"}, life_at=lambda step: life)
    (problem,) = audit.jobs(SimpleNamespace(trainers=[trainer]), on_server, secured)
    assert complaint in problem


def test_the_audit_notices_a_descriptor_leaked_for_each_job():
    before, after = Counter({("API", "socket"): 15}), Counter({("API", "socket"): 215})
    assert list(audit.descriptors(before, after))
