"""Signals that arrive in the middle of `submit()`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from offramp import Exporter
from offramp.snapshot.take import Plan
from tests.client.memory import buffer_bytes
from tests.client.models import fill, run_onnx, succeeded, tiny


def test_ctrl_c_anywhere_in_submit_harms_nothing(client, run_name):
    script = Path(__file__).with_name("interrupted.py")
    ended = subprocess.run([sys.executable, script, run_name], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    found = json.loads(ended.stdout)
    assert found["damage"] == []
    assert found["places"] > 300

    jobs = client.jobs(run_name)
    assert jobs[-1].status().step == found["last"]
    for job in jobs:  # Some got through before their interrupt came.
        result = run_onnx(succeeded(job), x=torch.ones(2, 4))
        assert result.unique().tolist() == [8 * job.status().step]


def test_an_interrupted_copy_gives_its_buffer_back(client, run_name, monkeypatch):
    write, model = Plan.write, tiny(500, 500)

    def write_and_stop(plan, memory):
        write(plan, memory)
        raise KeyboardInterrupt

    monkeypatch.setattr(Plan, "write", write_and_stop)
    before = buffer_bytes()
    with Exporter(run=run_name) as exporter:
        for _ in range(10):
            with pytest.raises(KeyboardInterrupt):
                exporter.submit(model, formats=())
        assert 0 < buffer_bytes() - before < 2 * model[0].weight.nbytes


def test_a_signal_handler_may_submit_in_the_middle_of_a_copy(client, run_name, monkeypatch):
    write, jobs = Plan.write, []

    def handle_a_signal_first(plan, memory):
        monkeypatch.setattr(Plan, "write", write)
        jobs.append(exporter.submit(fill(tiny(), 1), formats=()))
        write(plan, memory)

    monkeypatch.setattr(Plan, "write", handle_a_signal_first)
    with Exporter(run=run_name) as exporter:
        outer = exporter.submit(fill(tiny(), 2), formats=())
    assert [succeeded(job).state_dict()["0.bias"][0] for job in (*jobs, outer)] == [1, 2]
