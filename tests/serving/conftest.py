import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from offramp import Exporter

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / ".tools"
_PYTHON = {"PYTHONPATH": f"{TOOLS / 'optimum'}:{TOOLS / 'families/site-packages'}"}
_VLLM = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
_VLLM |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "PYTHONPATH": ""}
_PROGRAMS = {
    "optimum": ([sys.executable, HERE / "with_optimum.py"], _PYTHON),
    "vllm": ([TOOLS.with_name(".venv-vllm") / "bin/python", HERE / "with_vllm.py"], _VLLM),
    "transformers.js": (
        ["node", HERE / "with_transformers.mjs"],
        {"NODE_PATH": TOOLS / "node/node_modules"},
    ),
}


def _encoded(value):
    if not isinstance(value, torch.Tensor):
        return str(value)
    kind = str(value.dtype).removeprefix("torch.")
    return {"type": kind, "data": value.flatten().tolist(), "dims": list(value.shape)}


@pytest.fixture
def answer():
    """`answer(program, **request)` has that program load a folder, and gives what it printed."""

    def answer(program, **request):
        command, env = _PROGRAMS[program]
        done = subprocess.run(
            command,
            input=json.dumps(request, default=_encoded),
            env=os.environ | env | {"HF_HUB_OFFLINE": "1"},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        )
        return json.loads(done.stdout.splitlines()[-1])

    return answer


@pytest.fixture
def exporter(server, run_name):
    with Exporter(server.address, run=run_name, token=server.token) as exporter:
        yield exporter


@pytest.fixture
def fetch(tmp_path):
    def fetch(job):
        status = job.wait()
        print(job.logs(), status.timings, status.warnings)
        assert status.error is None
        return job.download(tmp_path / job.id)

    return fetch


@pytest.fixture
def download(exporter, fetch):
    def download(model, formats=("onnx-generate",), **options):
        folder = fetch(job := exporter.submit(model, formats=formats, **options))
        assert job.status().proof == "trainer"
        return folder

    return download
