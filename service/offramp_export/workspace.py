"""The folder through which a worker and a job's process talk: files in, files out.

The worker fills `input`. The process reads it and writes under `output`, and the worker treats
whatever it finds there as untrusted data.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from offramp.transport import paths
from offramp_export.manifest import Failure, Manifest, Proof

STAGES = ("rebuild", "trace", "convert", "validate")
"""The stages that pass inside the job's process."""

DISK_FULL = "disk_full"
"""The code of a failure that is the worker's, and returns the job to the queue."""
FULL_BYTES = 16 * 2**20
"""A disk with less room than this counts as full."""

_STANDS_FOR, _LONGEST_PATH = b"offramp: this stands for ", 2**13


class JobConfig(Struct, frozen=True):
    """What the worker tells the process, besides the snapshot."""

    allowed_factories: tuple[str, ...] = ()
    """`fnmatch` patterns for the `package.module:function` names that a snapshot may call."""
    labels: dict[str, str] = {}
    """The job's id, run, step and metrics, for the files that can hold them."""
    turn: int = 0
    """Counts the run's exports. It picks the share of size probes for a reused graph."""
    proved_by: str = ""
    """An earlier job in which the worker's model matched the trainer's, with these settings."""
    refuted: str = ""
    """Or else the error of one in which it did not."""

    @property
    def job(self) -> str:
        return self.labels.get("offramp.job", "")


class Report(Struct, frozen=True):
    """What the process tells the worker when it ends."""

    failure: Failure | None = None
    stage: str = ""
    """The stage in which it failed."""
    artifacts: tuple[str, ...] = ()
    """The files under `output` that passed validation."""
    weights_as: tuple[str, ...] = ()
    """Further names under which graphs look for `weights.safetensors`."""
    warnings: tuple[str, ...] = ()
    timings: dict[str, float] = {}
    graph_reused: bool = False
    proof: Proof | None = None
    graph_keys: tuple[str, ...] = ()
    """A SHA-256 for each graph that `new_graph` holds for the run's later jobs."""
    manifest: Manifest = Manifest()
    """What the job found, even if it failed."""

    def without_optional(self, cause: str) -> Report:
        """For an interim report, after the process has ended for this cause."""
        warning = f"The optional formats were left out. {cause}"
        return msgspec.structs.replace(self, warnings=(*self.warnings, warning))

    def beside(self, files: Iterable[str]) -> Report:
        """A failure, if the user's files cannot be published with the artifacts."""
        if (twice := paths.clash([*self.artifacts, *self.weights_as, *files])) is None:
            return self
        message = f"`files` has {twice!r}, where a format writes too. Give it another name."
        return msgspec.structs.replace(self, failure=Failure("bad_options", message), proof=None)


def graph_files(key: str) -> tuple[str, str]:
    """The names of a graph without its weights, and of what is known about it."""
    return f"{key}.graph", f"{key}.json"


def stand_in(path: Path, weights: Path) -> None:
    """Write a file in whose place the weights will be published.

    A job's process may make no link, and one to the weights would let it change them.
    """
    path.write_bytes(_STANDS_FOR + bytes(weights.absolute()))


def meant(path: Path) -> Path:
    """The weights if the file stands in for them, and else the file itself."""
    data = path.read_bytes() if path.is_file() and path.stat().st_size < _LONGEST_PATH else b""
    before, _, weights = data.partition(_STANDS_FOR)
    return Path(os.fsdecode(weights)) if weights and not before else path


def to_json(value: Any) -> bytes:
    """Python's text for a file name that is not UTF-8 has characters that JSON cannot hold."""

    def encodable(node: Any) -> Any:
        if isinstance(node, str):
            return node.encode(errors="backslashreplace").decode()
        if isinstance(node, dict):
            return {encodable(key): encodable(item) for key, item in node.items()}
        return list(map(encodable, node)) if isinstance(node, list | tuple) else node

    return msgspec.json.encode(encodable(msgspec.to_builtins(value)))


@dataclass(frozen=True)
class Workspace:
    root: Path

    def create(self) -> None:
        for folder in (self.snapshot, self.graphs, self.new_graph, self.scratch):
            folder.mkdir(mode=0o700, parents=True)

    @property
    def input(self) -> Path:
        return self.root / "input"

    @property
    def snapshot(self) -> Path:
        """As `offramp.snapshot.assemble` leaves it."""
        return self.input / "snapshot"

    @property
    def config(self) -> Path:
        return self.input / "config.json"

    @property
    def graphs(self) -> Path:
        """The run's latest graphs, each as its `graph_files`."""
        return self.input / "graphs"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def stage(self) -> Path:
        """Holds the name of the stage in progress."""
        return self.output / "stage"

    @property
    def report(self) -> Path:
        return self.output / "report.json"

    @property
    def interim_report(self) -> Path:
        """Written once the required formats have passed, in case an optional one kills the job."""
        return self.output / "interim.json"

    @property
    def new_graph(self) -> Path:
        """Holds the `graph_files` of each of the report's `graph_keys`."""
        return self.output / "graph"

    @property
    def scratch(self) -> Path:
        """The process's working, home and temporary folder."""
        return self.output / "scratch"

    def is_for_artifacts(self, name: str) -> bool:
        """Whether a job's process may have a file of this name under `output` published."""
        taken = self.stage, self.report, self.interim_report, self.new_graph, self.scratch
        own = {"manifest.json", "weights.safetensors", "sources.json", *(p.name for p in taken)}
        return paths.is_name(name) and name.partition("/")[0] not in own
