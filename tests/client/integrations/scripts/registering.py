"""Trains with MLflow as the logger and the registry, and runs the model that it calls best."""

import json
import sys
from pathlib import Path

import mlflow
import torch
from lightning.pytorch.loggers import MLFlowLogger

from offramp import Client
from offramp.integrations.mlflow import register
from offramp.lightning import ExportCallback
from tests.client.integrations.lit import Lit, X, loader, trainer

run, logger, model = sys.argv[1], MLFlowLogger(), Lit(scores=(3, 1, 2))
options = {"monitor": "loss/val", "formats": ["onnx"], "dynamic_axes": "batch"}
callback = ExportCallback(run=run, mlflow=True, **options)
trainer(callback, max_epochs=3, logger=logger).fit(model, loader(), loader())
best = Client().best(run)
register(best, run)

model.load_state_dict(best.state_dict())
(output,) = mlflow.pyfunc.load_model(f"models:/{run}@best").predict({"x": X.numpy()}).values()
registry = mlflow.MlflowClient()
found = {
    "versions": len(registry.search_model_versions()),
    "best_step": registry.get_model_version_by_alias(run, "best").tags["offramp.step"],
    "error": (model.eval()(X) - torch.from_numpy(output)).abs().max().item(),
    "tags": registry.get_run(logger.run_id).data.tags,
}
Path("found.json").write_text(json.dumps(found))
