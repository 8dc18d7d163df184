"""`manifest.json`: what an export holds, and how it was made and checked.

The manifests of every release must decode as these types, so fields are only added, with defaults.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from offramp.errors import IntegrityError
from offramp_export.made_up import Check

NAME = "manifest.json"

Proof = Literal["rebuild", "trainer"]
"""Whose outputs for these weights a file was shown to give: the worker's, or the trainer's."""

Metric = float | Literal["NaN", "Infinity", "-Infinity"]
PYTORCH, MOST_SCORES = "pytorch", 100
_Name = Annotated[str, msgspec.Meta(max_length=128)]
Scores = Annotated[
    dict[_Name, Annotated[dict[_Name, Metric], msgspec.Meta(max_length=MOST_SCORES)]],
    msgspec.Meta(max_length=32),
]
"""By format, and under `PYTORCH` for the model itself."""
_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Failure(Struct, frozen=True):
    code: str
    message: str
    traceback: str = ""


class File(Struct, frozen=True):
    sha256: str
    size: int


class Port(Struct, frozen=True):
    """An input or an output. A name in its shape is a dynamic axis."""

    name: str
    dtype: str
    shape: list[int | str | None]


class Ports(Struct, frozen=True):
    inputs: list[Port]
    outputs: list[Port]


class Bounds(Struct, frozen=True, omit_defaults=True):
    min: int | None
    max: int | None
    multiple_of: int | None = None


class RejectedRoute(Struct, frozen=True):
    route: str
    reason: str


class CheckedEarlier(Struct, frozen=True):
    """The probes of sizes that a reused graph passed in the job that converted it."""

    job_id: str
    probes: list[str]


class FormatEntry(Struct, frozen=True, omit_defaults=True):
    """One format. If it was left out, it has only `rejected_routes`."""

    file: str | None = None
    files: list[str] = []
    size: int | None = None
    proof: Proof | None = None
    route: str | None = None
    rejected_routes: list[RejectedRoute] | None = None
    max_abs_error: float | None = None
    tolerance_used: float | None = 0.0
    """The worst error over the error allowed there. Up to 1 passes."""
    probes: int = 0
    rounding_sensitive_probes: list[str] | None = None
    latency_ms: float | None = None
    latency_ms_by_route: dict[str, float] = {}
    reused: bool | None = None
    checked_earlier: CheckedEarlier | None = None
    opset: int | None = None
    oldest_onnxruntime: str | None = None
    checked_packed: bool | None = None
    rejects_nan: list[str] | None = None
    """The inputs in which NaN makes the file raise an error."""
    graphs: dict[str, Ports] = {}
    tolerance: float | Literal["accept_reduced"] | None = None
    relative_error: float | None = None
    float32_latency_ms: float | None = None
    float32_size: int | None = None
    kl_divergence: float | None = None
    """Of a language model's next token from PyTorch's, in nats."""
    same_top_token: float | None = None
    checks: list[Check] = []
    """For `offramp verify`."""


class CallEntry(Struct, frozen=True):
    """What became of one of the trainer's calls, in one format."""

    call: str
    format: str
    outcome: Literal["matched", "left out"]
    against: Proof | None = None
    error: float | None = None
    """Against the trainer's outputs: the largest root mean square, as a share of the output's."""
    note: str = ""
    """How it was passed to the files, or why it was not."""


class PartEntry(Struct, frozen=True):
    """What a part's files take and return. The manifest has these fields for the whole model."""

    method: str
    proof: Proof | None
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[str, str]
    axes: dict[str, Bounds]
    unchecked_axes: list[str]
    probes: list[str]


class Manifest(Struct, frozen=True):
    format: Literal[1] = 1

    # Whoever publishes the export fills in these.
    job_id: str = ""
    run: str = ""
    name: str = ""
    step: int | None = None
    metrics: dict[str, Metric] = {}
    submit_time: _Time | None = None
    order_time: _Time | None = None
    policy: dict[str, Any] = {}
    launch: dict[str, Any] = {}
    series: str | None = None
    pushed: bool = False
    diverged: bool = False
    error: Failure | None = None
    files: dict[str, File] = {}
    timings: dict[str, float] = {}
    trainer_versions: dict[str, str] = {}

    warnings: tuple[str, ...] = ()
    graph_reused: bool = False
    proof: Proof | None = None

    # An export of weights alone has none of the rest.
    versions: dict[str, str] = {}
    installed_packages: dict[str, str] = {}
    method: str = "forward"
    replaced: dict[str, str] = {}
    upcast: dict[str, str] = {}
    preparation: list[str] = []
    configs: list[str] = []
    """The files that describe a Transformers model."""
    inputs: list[Port] = []
    outputs: list[Port] = []
    constants: dict[str, str] = {}
    axes: dict[str, Bounds] = {}
    unchecked_axes: list[str] = []
    accepted_branches: list[str] = []
    probes: list[str] = []
    parts: dict[str, PartEntry] = {}
    formats: dict[str, FormatEntry] = {}
    """Those of a part are named `PART/FORMAT`."""
    calls: list[CallEntry] = []
    trainer_outputs: dict[str, float | None] = {}
    """The error of the worker's model on each call whose outputs the trainer sent."""
    proved_by: _Name | None = None
    """The job in which the worker's model matched the trainer's, with this code and settings."""
    proof_covers: str | None = None
    scores: Scores = {}
    evaluation: _Name = ""
    """The SHA-256 of the set that they are of."""

    @property
    def artifacts(self) -> tuple[str, ...]:
        """The names of the files that the pipeline wrote."""
        return (*(name for entry in self.formats.values() for name in entry.files), *self.configs)

    def needed_by(self, file: str) -> list[str]:
        """An ONNX file, and then the file that has its weights, if any."""
        own = (entry.files for entry in self.formats.values() if entry.file == file)
        return list(dict.fromkeys([file, *next(own, ()), *{f"{file}.data"} & self.files.keys()]))

    def file_of(self, format: str) -> str | None:
        return self.formats.get(format, FormatEntry()).file

    def ports_of(self, file: str) -> Ports:
        """As the graph itself declares them, if the manifest has that."""
        for entry in self.formats.values():
            if file in entry.graphs:
                return entry.graphs[file]
        names = (name for name, entry in self.formats.items() if entry.file == file)
        owner = self.parts.get(next(names, "").partition("/")[0], self)
        return Ports(owner.inputs, owner.outputs)

    def encode(self) -> bytes:
        fields = self.__struct_fields__
        written = fields if self.versions else fields[: fields.index("versions")]
        encoded = msgspec.json.encode({name: getattr(self, name) for name in written})
        return msgspec.json.format(encoded) + b"\n"


def decode(data: bytes, job_id: str) -> Manifest:
    try:
        return msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise IntegrityError(f"The {NAME} of job {job_id} is malformed: {error}") from None


def metrics(values: Mapping[str, float]) -> dict[str, Metric]:
    """JSON has no NaN and no infinity. Both Python's `float` and JavaScript's read these."""

    def spelled(value: float) -> Metric:
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"

    return {name: spelled(value) for name, value in sorted(values.items())}


def labels(job: str, run: str, step: int | None, values: Mapping[str, float]) -> dict[str, str]:
    """For a file's own metadata, so that a copy of it can be traced to its job."""
    found = {"job": job, "run": run, "step": step}
    found["metrics"] = msgspec.json.encode(metrics(values)).decode()
    return {f"offramp.{key}": str(value) for key, value in found.items() if value is not None}
