"""Runs training scripts, with real ranks, against a test's server."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support import free_port

ROOT = Path(__file__).parents[3]
EXAMPLES = ROOT / "examples"
SCRIPTS = Path(__file__).parent / "scripts"


def torchrun(ranks, *flags):
    where = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [
        os.getenv("TRAINER_PYTHON", sys.executable),
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *where,
        *flags,
    ]


def run(command, server, folder, *, succeeds=True, env=None):
    """Returns all that it printed. A hang fails the test, and ends every rank."""
    own = {"OMP_NUM_THREADS": "1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    own["PYTHONPATH"] = str(ROOT)
    process = subprocess.Popen(
        list(map(str, command)),
        env=os.environ | server.client_env | own | (env or {}),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=270)
    except BaseException:
        os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to the ranks.
        print(process.communicate()[0])
        raise
    assert (process.returncode == 0) == succeeds, output[-6000:]
    return output
