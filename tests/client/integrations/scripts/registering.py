"""Trains with MLflow as the logger and the registry, and runs the model that it calls best."""

import json
import sys
from pathlib import Path

import mlflow
import torch
from lightning.pytorch.loggers import MLFlowLogger
from transformers import Trainer, TrainingArguments

from offramp import Client, Evaluation, transformers
from offramp.integrations.mlflow import register
from offramp.lightning import ExportCallback
from tests.client.integrations.lit import Lit, X, loader, trainer
from tests.client.integrations.test_transformers import ROWS, Regressor

run, logger, model = sys.argv[1], MLFlowLogger(), Lit(scores=(3, 1, 2))
options = {"monitor": "loss/val", "formats": ["onnx"], "dynamic_axes": "batch"}
mlflow.delete_experiment(mlflow.create_experiment(run))
evaluation = Evaluation([(X, 0)], lambda outputs, targets: {"rows (all)": len(outputs["output"])})
callback = ExportCallback(run=run, mlflow=True, evaluation=evaluation, **options)
trainer(callback, max_epochs=3, logger=logger).fit(model, loader(), loader())
best = Client().best(run)
register(best, run)

model.load_state_dict(best.state_dict())
(output,) = mlflow.pyfunc.load_model(f"models:/{run}@best").predict({"x": X.numpy()}).values()
registry = mlflow.MlflowClient()

last = transformers.ExportCallback(run=f"{run}-b", formats=(), wait_at_end=200)
options = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "mlflow", "use_cpu": True}
Trainer(Regressor(), TrainingArguments("out", **options), None, ROWS, callbacks=[last]).train()
own = mlflow.last_active_run().data
found = {
    "versions": len(registry.search_model_versions()),
    "best_step": registry.get_model_version_by_alias(run, "best").tags["offramp.step"],
    "error": (model.eval()(X) - torch.from_numpy(output)).abs().max().item(),
    "tags": registry.get_run(logger.run_id).data.tags,
    "scores": registry.get_run(logger.run_id).data.metrics,
    "signature": mlflow.models.get_model_info(f"models:/{run}@best").signature.inputs.input_names(),
    "trainers_own": [*own.metrics, *own.tags],
}
Path("found.json").write_text(json.dumps(found))
