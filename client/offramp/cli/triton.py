"""Lays a job out as one version of a model in a Triton model repository."""

from __future__ import annotations

import json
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
    model = asked[0] if asked else "model.onnx"
    if model not in status.artifacts:
        raise ArtifactNotFound(f"Job {status.id} is {status.state}, and has no {model} to serve.")
    return *manifest.decode(job.read(manifest.NAME), job.id).needed_by(model), manifest.NAME


def add_version(job: Job, repository: Path, chosen: Sequence[str]) -> list[Path]:
    run = names.check_run(job.status().run)
    home = repository / run
    text = config(run, manifest.decode(job.read(manifest.NAME), job.id))
    home.mkdir(parents=True, exist_ok=True)
    taken = [int(path.name) for path in home.iterdir() if path.name.isdecimal()]
    version = home / str(max(taken, default=0) + 1)
    # A running Triton may be polling the folder, and must never see half a version.
    with tempfile.TemporaryDirectory(dir=home, prefix=".") as scratch:
        draft = job.download(Path(scratch, "version"), names=chosen)
        (draft / chosen[0]).rename(draft / "model.onnx")
        Path(scratch, "config.pbtxt").write_text(text)
        Path(scratch, "config.pbtxt").replace(home / "config.pbtxt")
        draft.rename(version)
    return [home / "config.pbtxt", *sorted(version.iterdir())]


def config(name: str, described: manifest.Manifest) -> str:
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
