"""Lays a job out as one version of a model in a Triton model repository."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from offramp.config import names
from offramp.errors import ArtifactNotFound, OfframpError, UsageError
from offramp.job import Job
from offramp.remote.status import JobStatus
from offramp_export import manifest

_TYPES = {
    "bool": "BOOL",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
    **{
        f"{sign}int{bits}": f"{sign}int{bits}".upper()
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


def files(job: Job, status: JobStatus, asked: Sequence[str]) -> tuple[str, ...]:
    """The files of a version, the model first."""
    if len(asked) > 1 or not all(name.endswith(".onnx") for name in asked):
        raise UsageError("With --layout triton, --file names the one ONNX file to serve.")
    graphs = [name for name in status.artifacts if name.endswith(".onnx")]
    described = manifest.decode(job.read(manifest.NAME), job.id) if graphs else manifest.Manifest()
    model = asked[0] if asked else described.file_of("onnx") or "model.onnx"
    if model not in graphs:
        others = f" Name one with --file: {', '.join(graphs)}." if graphs else ""
        raise ArtifactNotFound(
            f"Job {status.id} is {status.state}, and has no {model} to serve.{others}"
        )
    return *described.needed_by(model), manifest.NAME


def add_version(job: Job, repository: Path, chosen: Sequence[str]) -> list[Path]:
    run = names.check_run(job.status().run)
    home = repository / run
    text = config(run, manifest.decode(job.read(manifest.NAME), job.id).ports_of(chosen[0]))
    home.mkdir(parents=True, exist_ok=True)
    version = home / str(_newest(home) + 1)
    # A running Triton may be polling the folder, and must never see half a version.
    with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
        draft = job.download(Path(scratch, "version"), names=chosen)
        for name in chosen:
            (draft / name).rename(draft / ("model.onnx" if name == chosen[0] else Path(name).name))
        shutil.rmtree(draft / Path(chosen[0]).parts[0], ignore_errors=True)  # A part's, now empty.
        Path(scratch, "config.pbtxt").write_text(text)
        Path(scratch, "config.pbtxt").replace(home / "config.pbtxt")
        draft.rename(version)
    return [home / "config.pbtxt", *sorted(version.iterdir())]


def keep_newest(repository: Path, asked: Sequence[str], job: Job) -> None:
    """Add a version, unless the newest is this job already."""
    home = repository / names.check_run((status := job.status()).run)
    newest = home / str(_newest(home)) / manifest.NAME
    if not (newest.exists() and newest.read_bytes() == job.read(manifest.NAME)):
        add_version(job, repository, files(job, status, asked))


def _newest(home: Path) -> int:
    return max((int(path.name) for path in home.glob("*") if path.name.isdecimal()), default=0)


def config(name: str, described: manifest.Ports) -> str:
    # Every axis is spelled out: no check can show that the rows of a batch are independent, as
    # Triton's own batching would assume.
    lines = [f"name: {_quoted(name)}", 'platform: "onnxruntime_onnx"', "max_batch_size: 0"]
    for role, tensors in (("input", described.inputs), ("output", described.outputs)):
        for tensor in tensors:
            if tensor.dtype not in _TYPES:
                raise OfframpError(
                    f"Triton has no type for {tensor.name}, which is {tensor.dtype}."
                )
            dims = [size if isinstance(size, int) else -1 for size in tensor.shape]
            lines += [
                f"{role} {{",
                f"  name: {_quoted(tensor.name)}",
                f"  data_type: TYPE_{_TYPES[tensor.dtype]}",
                # Its ONNX back end takes [1] for a scalar, and refuses a reshape to no dimensions.
                f"  dims: {dims or [1]}",
                "}",
            ]
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
