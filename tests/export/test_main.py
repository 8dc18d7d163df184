"""Captured snapshots, rebuilt and exported in processes of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from offramp.snapshot.format.description import DESCRIPTION, WEIGHTS
from offramp_export.workspace import STAGES
from tests.export.cases.case import Stack
from tests.export.harness import assert_matches, new_workspace

TRAINER = """
import sys
from pathlib import Path

import lightning, torch, torchmetrics
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Options
from tests.snapshots import save

STEP = 0

class Classifier(lightning.LightningModule):
    def __init__(self, temperature=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.head = torch.nn.Linear(6, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.losses = []

    def forward(self, x):
        if self.hparams.temperature == 0:
            import not_on_the_worker
        return self.head(x) / self.hparams.temperature

    def training_step(self, x):
        global STEP
        STEP += 1
        self.accuracy(self(x), torch.zeros(len(x), dtype=torch.long))
        self.losses.append(float(self(x).sum().detach()))
        self.head.weight.data += 0.1

model, x = Classifier(), torch.randn(4, 6)
for folder, temperature in zip(sys.argv[1:], [1.0, 1.0, 2.0, 0, 1.0]):
    model.hparams.temperature = 1.0
    model.training_step(x)
    model.hparams.temperature = temperature
    expected = model(x).detach() if temperature else None
    inputs = Inputs((x,), expected_outputs=expected)
    save(Path(folder), model, inputs, Options(dynamic_axes="batch"))
"""


@pytest.fixture(scope="module")
def epochs(tmp_path_factory, apart):
    folder = tmp_path_factory.mktemp("run")
    workspaces = [new_workspace(folder) for _ in range(5)]
    (folder / "train.py").write_text(TRAINER)
    command = [sys.executable, folder / "train.py", *(w.snapshot for w in workspaces)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
    (workspaces[4].snapshot / DESCRIPTION).write_text("{")
    outcomes = [apart.run(workspaces[0])]
    for workspace in workspaces[1:]:
        shutil.copytree(workspaces[0].new_graph, workspace.graphs, dirs_exist_ok=True)
        outcomes.append(apart.run(workspace))
    return outcomes


def test_a_job_reports_its_files_stages_and_errors(epochs):
    report = epochs[0].report

    assert report.artifacts == ("model.onnx", "model.pt"), report
    assert report.timings.keys() == set(STAGES)
    assert report.manifest.versions["torch"] == torch.__version__
    assert 0 <= epochs[0].entry()["tolerance_used"] <= 1


def test_metrics_and_step_counters_do_not_prevent_reuse_and_a_temperature_does(epochs):
    assert [outcome.code for outcome in epochs[:3]] == [None] * 3
    assert [outcome.report.graph_reused for outcome in epochs[:3]] == [False, True, False]


def test_a_missing_package_is_named_with_the_users_line(epochs):
    assert epochs[3].code == "missing_package"
    assert "import not_on_the_worker" in epochs[3].report.failure.traceback


def test_a_damaged_snapshot_still_gives_a_report(epochs):
    assert (epochs[4].code, epochs[4].report.stage) == ("bad_snapshot", "rebuild")


@pytest.mark.large
@pytest.mark.timeout(900)
def test_a_model_past_two_gigabytes_exports_within_its_memory_bound(tmp_path, apart):
    model = Stack(
        *(layer for _ in range(36) for layer in (nn.Linear(4096, 4096), nn.LayerNorm(4096)))
    )
    weights = sum(tensor.nbytes for tensor in model.parameters())
    x, formats = torch.randn(2, 4, 4096), ("onnx", "torchscript", "pt2")
    outcome = apart.export(tmp_path, model, x, dynamic_axes="batch", formats=formats)

    peak = apart.peak_bytes
    print(f"{weights / 1e9:.2f} GB of weights, and a peak of {peak / 1e9:.2f} GB")
    assert weights > 2**31
    assert outcome.entry()["files"] == ["model.onnx", WEIGHTS]
    assert peak < 3 * weights + 1.5e9
    (outcome.workspace.snapshot / WEIGHTS).replace(outcome.workspace.output / WEIGHTS)
    assert_matches(outcome.open(), model, torch.randn(3, 4, 4096))
