"""Registers exports in MLflow."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy

from offramp.client import Client
from offramp.errors import JobNotFound, OfframpError, UsageError
from offramp.integrations.following import metric_name, scores_of
from offramp.job import Job
from offramp.remote.status import JobStatus
from offramp_export import manifest

try:
    import mlflow
    from mlflow.entities import Metric
    from mlflow.exceptions import MlflowException
    from mlflow.models import Model, ModelSignature
    from mlflow.types import Schema, TensorSpec
except ImportError as error:
    raise UsageError(f"{error}. Install it with: pip install 'offramp[mlflow]'") from error

__all__ = ["register"]

_FORMATS = ("onnx", "onnx-fp16", "onnx-int8", "onnx-int4")
_JOB = "offramp.job"


def register(job: Job, name: str) -> str:
    """Make a successful export a version of a registered model, and keep the alias `best` current.

    It goes to MLflow's present tracking URI. Loading it with `mlflow.pyfunc.load_model` needs
    `onnx` and `onnxruntime`, and no Offramp. A job that is registered already keeps its version.

    Args:
        job: A successful job with an ONNX file.
        name: The registered model, which is created if need be.

    Returns:
        The version.

    Raises:
        UsageError: The job has no ONNX file.
    """
    status, registry = job.status(), mlflow.MlflowClient()
    described = manifest.Manifest()
    if manifest.NAME in status.artifacts:
        described = manifest.decode(job.read(manifest.NAME), job.id)
    file = next(filter(status.artifacts.__contains__, map(described.file_of, _FORMATS)), None)
    if file is None:
        cure = (
            "It takes one file, and not parts." if described.parts else "Add 'onnx' to `formats`."
        )
        raise UsageError(f"Job {job.id} has no model.onnx for MLflow. {cure}")
    with suppress(MlflowException):  # It exists, or else the next call says what is wrong.
        registry.create_registered_model(name)
    versions = _versions(registry, name)
    version = versions.get(job.id)
    if version is None:
        with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
            _write_model(job, described, file, Path(folder))
            version = versions[job.id] = _add_version(registry, name, status, folder)
    with suppress(JobNotFound):
        best = job._of_same_server(f"{status.run}@best").status().id
        if best_version := versions.get(best):
            registry.set_registered_model_alias(name, "best", best_version)
    return version


def register_apart(job: Job, name: str) -> None:
    """`register`, in another process."""
    settings = {
        "OFFRAMP_ADDRESS": str(job._connection.address),
        "OFFRAMP_TOKEN": job._connection.token or "",
        "MLFLOW_TRACKING_URI": mlflow.get_tracking_uri(),
        "MLFLOW_REGISTRY_URI": mlflow.get_registry_uri(),
    }
    command = [sys.executable, "-P", "-m", __name__, job.id, name]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise OfframpError(done.stderr.strip().rpartition("\n")[2])


def _versions(registry: mlflow.MlflowClient, name: str) -> dict[str, str]:
    """By job. Databricks filters by name alone, and gives tags only for a single version."""
    quote = '"' if "'" in name else "'"
    if quote in name:
        raise UsageError(f"MLflow cannot search for {name!r}, which has both kinds of quotes.")
    found, token = {}, None
    while True:
        page = registry.search_model_versions(f"name = {quote}{name}{quote}", page_token=token)
        for each in page:
            whole = registry.get_model_version(name, each.version) if callable(each.tags) else each
            found[whole.tags.get(_JOB, "")] = str(each.version)
        if not (token := page.token):
            return found


def _signature(ports: manifest.Ports) -> ModelSignature:
    def spec(port: manifest.Port) -> TensorSpec:
        shape = [size if isinstance(size, int) else -1 for size in port.shape]
        return TensorSpec(numpy.dtype(port.dtype), shape, port.name)

    return ModelSignature(*(Schema(list(map(spec, s))) for s in (ports.inputs, ports.outputs)))


def _write_model(job: Job, described: manifest.Manifest, file: str, folder: Path) -> None:
    """As `mlflow.onnx.save_model` would, which needs onnx here and the whole model in memory."""
    job.download(folder, names=[*described.needed_by(file), manifest.NAME])
    (folder / "requirements.txt").write_text("mlflow\nonnx\nonnxruntime\n")
    model = Model(signature=_signature(described.ports_of(file)))
    model.add_flavor("onnx", data=file, providers=["CPUExecutionProvider"])
    model.add_flavor("python_function", loader_module="mlflow.onnx", data=file)
    model.save(str(folder / "MLmodel"))


def _add_version(registry: mlflow.MlflowClient, name: str, status: JobStatus, folder: str) -> str:
    """Its files and metrics get a run of their own, in an experiment with the model's name."""
    tags = {_JOB: status.id, "offramp.run": status.run, "offramp.step": str(status.step)}
    tags |= {"offramp.proof": status.proof or "", "offramp.location": status.location}
    title = f"{status.run}-{status.step}"
    run = registry.create_run(_experiment(registry, name), tags=tags, run_name=title).info
    metrics = [
        Metric(metric_name(key), value, run.start_time, status.step or 0)
        for key, value in {**status.metrics, **scores_of(status)}.items()
    ]
    registry.log_batch(run.run_id, metrics)
    registry.log_artifacts(run.run_id, folder, "model")
    registry.set_terminated(run.run_id)
    source = f"{run.artifact_uri}/model"
    return str(registry.create_model_version(name, source, run.run_id, tags).version)


def _experiment(registry: mlflow.MlflowClient, name: str) -> str:
    """One that was deleted keeps its name and takes no runs. It stays deleted."""
    if str(registry.tracking_uri).startswith("databricks"):  # There, a name is a workspace's path.
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or f"/Shared/{name}"
    title, number = name, 1
    while (found := registry.get_experiment_by_name(title)) and found.lifecycle_stage != "active":
        title = f"{name} ({(number := number + 1)})"
    return str(found.experiment_id if found else registry.create_experiment(title))


if __name__ == "__main__":
    register(Client().job(sys.argv[1]), sys.argv[2])
