"""Exporting a captured model in another process, which cannot import the tests' code."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import torch

from offramp.snapshot import take
from offramp.snapshot.format.description import Lineage
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.in_place import InPlace
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import parts
from offramp.submit.evidence import Evidence
from offramp.submit.watching import Watch, Watched
from offramp_export.workspace import Report
from tests.export.harness import Outcome, new_workspace, options_for
from tests.snapshots import save


class Apart:
    runs_if_unproved = False
    """Whether a watched model with no recorded outputs runs its example, as in a first `submit`."""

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
        watched = Watched()
        with Watch(model.eval(), samples := watched.of(model, "forward")), torch.no_grad():
            validate()
        then()
        runs = self.runs_if_unproved and not samples.proving(None, any_shape=True)
        return self.submit(new_workspace(folder, after), model, (), None, given, watched, runs)

    def export_once_run(self, folder, model, *args, kwargs=None, after=None, **given):
        """As the first `submit(model, args, kwargs)` of a model that nobody watches."""
        workspace = new_workspace(folder, after)
        return self.submit(workspace, model, args, kwargs, given, Watched(), runs=True)

    def submit(self, workspace, model, args, kwargs, given, watched, runs):
        given = {"formats": ["onnx"], **given}
        request, called = parts.parse(model, args, kwargs, given, watched)
        inventory = Inventory.of(model)
        evidence = Evidence.of(request, inventory, take.list_weights(inventory, None), called, None)
        if runs:
            evidence = evidence.with_example_run(Inventory.of)
        lineage = Lineage(why_none=evidence.problem or "")
        InPlace(evidence.added(), inventory, evidence.weights, lineage).save(workspace.snapshot)
        return self.run(workspace)

    def run(self, workspace):
        workspace.config.write_text('{"labels": {"offramp.job": "apart"}}')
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
