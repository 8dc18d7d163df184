"""`offramp.export`: one export on this machine, with no server."""

from __future__ import annotations

import hashlib
import importlib.util
import shutil
import tempfile
import uuid
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import msgspec

from offramp.config import names
from offramp.errors import ExportFailed, UsageError
from offramp.local import process
from offramp.remote.status import Artifact, JobError, JobState, JobStatus
from offramp.snapshot.format.description import (
    FILES,
    WEIGHTS,
    Description,
    Factory,
)
from offramp.submit import arguments, once
from offramp.submit.arguments import ExportOptions
from offramp.transport import folders
from offramp_export import manifest
from offramp_export.workspace import JobConfig, Report, Workspace

_RUN = "local"
_EXTRA = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")


def export(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    folder: str | PathLike[str],
    step: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    name: str = "",
    **options: Unpack[ExportOptions],
) -> JobStatus:
    """Export a model into a folder, with the files and the checks that a server would give it.

    It runs the example once, and leaves the model as it was. The conversion runs in a process of
    its own, and a terminal shows its progress. It needs the extra `export`.

    Args:
        model: As for `Exporter.submit`.
        args: As for `Exporter.submit`.
        kwargs: As for `Exporter.submit`.
        folder: It is made if need be, and changes only if the export succeeds. The files of an
            earlier export there are then replaced or removed, and any others stay.
        step: For the manifest.
        metrics: For the manifest.
        name: For the manifest.
        **options: Any other option of `Exporter.submit` but `local_only` and `promote`.

    Returns:
        The outcome, with its `proof`, `warnings` and `artifacts`.

    Raises:
        ExportFailed: The export failed. The error's `status` has the cause.
        UsageError: An argument is wrong, or the extra is not installed.
        CaptureError: The model or the weights cannot be copied as they are.
    """
    if options.get("promote"):
        raise UsageError("`promote` moves an alias, which only a server has.")
    converts = arguments.parse_options(options).formats != ()
    if converts and (lacking := [name for name in _EXTRA if not importlib.util.find_spec(name)]):
        raise UsageError(
            f"An export without a server needs the `export` extra, and {lacking[0]} is missing. "
            'In Offramp\'s folder, run: pip install ".[export]"'
        )
    status = JobStatus(
        uuid.uuid4().hex[:24],
        _RUN,
        JobState.RUNNING,
        name=names.check_label("`name`", name),
        step=arguments.parse_step(step),
        metrics=arguments.parse_metrics(metrics),
        attempts=1,
        submitted_at=datetime.now(UTC),
    )
    target = Path(folder).expanduser().absolute()
    if target.exists() and not target.is_dir():
        raise UsageError(f"`folder` names {folder}, which is a file.")
    snapshot = once.snapshot(model, args, kwargs, options)
    # On the folder's own disk, from where the files move without a copy.
    beside = next(each for each in (target, *target.parents) if each.exists())
    with tempfile.TemporaryDirectory(prefix=".offramp-", dir=beside) as root:
        workspace = Workspace(Path(root))
        workspace.create()
        description = snapshot.save(workspace.snapshot)
        report = _convert(workspace, description, status)
        status = replace(
            status,
            warnings=report.warnings,
            timings=report.timings,
            started_at=status.submitted_at,
            finished_at=datetime.now(UTC),
        )
        if failure := report.failure:
            error = JobError(failure.code, failure.message, failure.traceback)
            raise ExportFailed(
                replace(status, state=JobState.FAILED, stage=report.stage, error=error)
            )
        artifacts = _publish(workspace, description, report, status, target)
    return replace(
        status,
        state=JobState.SUCCEEDED,
        artifacts=artifacts,
        proof=report.proof,
        location=str(target),
        scores={
            format: {name: float(score) for name, score in own.items()}
            for format, own in report.manifest.scores.items()
        },
        evaluation=report.manifest.evaluation,
    )


def _convert(workspace: Workspace, description: Description, status: JobStatus) -> Report:
    if (architecture := description.architecture) is None:
        return Report()
    allowed = (architecture.factory,) if isinstance(architecture, Factory) else ()
    labels = manifest.labels(status.id, status.run, status.step, status.metrics)
    workspace.config.write_bytes(msgspec.json.encode(JobConfig(allowed, labels)))
    return process.run(workspace).beside(description.files)


def _publish(
    workspace: Workspace, description: Description, report: Report, status: JobStatus, target: Path
) -> dict[str, Artifact]:
    sources = {WEIGHTS: workspace.snapshot / WEIGHTS}
    sources |= {name: workspace.output / name for name in report.artifacts}
    sources |= {name: workspace.snapshot / FILES / name for name in description.files}
    artifacts = {name: _artifact(path) for name, path in sources.items()}
    for index, name in enumerate(report.weights_as):  # Not a link, which `onnx.load` refuses.
        sources[name] = shutil.copyfile(sources[WEIGHTS], workspace.root / f"weights-{index}")
        artifacts[name] = artifacts[WEIGHTS]
    described = msgspec.structs.replace(
        report.manifest,
        job_id=status.id,
        run=status.run,
        name=status.name,
        step=status.step,
        metrics=manifest.metrics(status.metrics),
        submit_time=status.submitted_at,
        warnings=report.warnings,
        files={name: manifest.File(each.sha256, each.size) for name, each in artifacts.items()},
        timings=report.timings,
        trainer_versions=description.versions,
    )
    sources[manifest.NAME] = workspace.root / manifest.NAME  # It comes last, as in the storage.
    sources[manifest.NAME].write_bytes(described.encode())
    artifacts[manifest.NAME] = _artifact(sources[manifest.NAME])

    for name in sources:
        if (target / name).is_dir():
            raise UsageError(
                f"{target / name} is a folder, and the export has a file of that name."
            )
    folders.remove_earlier(target, status.id, but=sources)
    for name, path in sources.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target / name)
    return artifacts


def _artifact(path: Path) -> Artifact:
    with path.open("rb") as file:
        return Artifact(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
