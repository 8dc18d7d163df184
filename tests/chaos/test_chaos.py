import subprocess
import sys

import pytest

from tests.chaos.cluster import ROOT
from tests.support import program


@pytest.mark.timeout(1200)
def test_nothing_is_lost_or_leaked_when_every_kind_of_fault_strikes():
    for name in ("minio", "postgres", "initdb"):
        program(name)
    subprocess.run([sys.executable, "-m", "tests.chaos", "--jobs", "10"], cwd=ROOT, check=True)
