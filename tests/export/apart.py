"""Exporting a captured model in another process, which cannot import the tests' code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import torch

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.take import save
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import arguments, evidence
from offramp.submit.watching import Samples, Watch
from offramp_export.workspace import Report
from tests.export.harness import Outcome, new_workspace, options_for


class Apart:
    def __init__(self):
        self._process = None
        self.peak_bytes = 0
        """The last job's memory."""

    def export(self, folder, model, *args, kwargs=None, after=None, **options):
        workspace = new_workspace(folder, after)
        save(workspace.snapshot, model, Inputs(args, kwargs or {}), options_for(**options))
        return self.run(workspace)

    def export_watched(self, folder, model, validate, then=lambda: None, after=None, **given):
        """As after `Exporter.watch`, a call of `validate`, one of `then`, and `submit(model)`."""
        samples = Samples("forward")
        with Watch(model.eval(), samples), torch.no_grad():
            validate()
        then()
        request = arguments.parse(model, (), None, {"formats": ["onnx"], **given}, samples)
        request = evidence.added(request, Inventory.of(model), samples, runs_here=False)
        workspace = new_workspace(folder, after)
        save(workspace.snapshot, model, request.inputs, request.options, request.recorded)
        return self.run(workspace)

    def run(self, workspace):
        workspace.config.write_text("{}")
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("forked.py")],
            env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            print(workspace.root, file=self._process.stdin, flush=True)
            self.peak_bytes = int(self._process.stdout.readline())
        except BaseException:
            self.close()  # Or the next test would get this job's answer.
            raise
        print((workspace.root / "log").read_text())
        return Outcome(workspace, msgspec.json.decode(workspace.report.read_bytes(), type=Report))

    def close(self):
        if process := self._process:
            self._process = None
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
