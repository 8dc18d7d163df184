"""What the callbacks tell the trainer's logger and MLflow."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import Trainer, TrainerCallback, TrainingArguments

from offramp import transformers
from offramp.lightning import ExportCallback
from tests.client.integrations.lit import Lit, loader, trainer
from tests.client.integrations.test_transformers import ROWS, Regressor
from tests.support import eventually

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]

MLFLOW = Path(__file__).parents[3] / ".tools" / "mlflow"


def tensorboard(folder):
    events = EventAccumulator(str(folder)).Reload()
    locations = events.Tensors("offramp/location/text_summary")
    return [each.value for each in events.Scalars("offramp/proof")], [
        each.tensor_proto.string_val[0].decode() for each in locations
    ]


def test_lightnings_loggers_get_each_outcome(run_name, tmp_path):
    loggers = [CSVLogger(tmp_path / "csv"), TensorBoardLogger(tmp_path / "board")]
    callback = ExportCallback(run=run_name, formats=["torchscript"], wait_at_end=200)
    trainer(callback, max_epochs=2, logger=loggers).fit(Lit(), loader(), loader())
    locations = {job.status().location for job in callback.jobs}

    with Path(loggers[0].log_dir, "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["offramp/job"]]
    assert {row["offramp/location"] for row in rows} == locations
    assert [row["offramp/state"] for row in rows] == ["SUCCEEDED"] * 2
    proofs, texts = tensorboard(loggers[1].log_dir)
    assert (proofs, set(texts)) == ([2, 2], locations)


def test_an_outcome_is_logged_at_the_next_step_of_a_trainer(run_name, tmp_path, monkeypatch):
    callback = transformers.ExportCallback(run=run_name, formats=())

    class Patient(TrainerCallback):
        def on_epoch_begin(self, *args, **kwargs):
            session = callback._driver.exporter._local.session
            eventually(lambda: session is None or session.handoff.ended)

    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / "board"))
    options = {"num_train_epochs": 2, "save_strategy": "no", "report_to": "tensorboard"}
    arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
    fitted = Trainer(Regressor(), arguments, None, ROWS, callbacks=[callback, Patient()])
    fitted.train()
    first = callback.jobs[0].status()

    entry = next(each for each in fitted.state.log_history if "offramp/job" in each)
    assert (entry["offramp/job"], entry["offramp/location"]) == (first.id, first.location)
    assert "train_runtime" in fitted.state.log_history[-1]
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert events.Scalars("train/offramp/succeeded")[0].value == 1


@pytest.mark.skipif(not (MLFLOW.exists() or os.getenv("CI")), reason="Run `make test-systems`.")
def test_mlflow_loads_the_best_export(run_name, tmp_path):
    env = {
        "PYTHONPATH": f"{MLFLOW}{os.pathsep}{MLFLOW.parents[1]}",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    script = Path(__file__).parent / "scripts" / "registering.py"
    subprocess.run(
        [sys.executable, script, run_name], cwd=tmp_path, env=os.environ | env, check=True
    )
    found = json.loads((tmp_path / "found.json").read_text())

    assert (found["versions"], found["best_step"]) == (3, "8")
    assert found["error"] < 1e-5
    assert found["tags"]["offramp/state"] == "SUCCEEDED"
    assert (
        found["scores"]["offramp/onnx/rows _all_"] == found["scores"]["offramp/pytorch/rows _all_"]
    )
    assert found["signature"] == ["x"]
    assert {"train_loss", "offramp/succeeded", "offramp/job"} <= set(found["trainers_own"])
