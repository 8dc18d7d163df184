"""One export in a process of its own, from a workspace's input to its report."""

from __future__ import annotations

import site
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from offramp.errors import RebuildError, SnapshotError
from offramp.snapshot.format.description import DESCRIPTION, WEIGHTS, Description
from offramp_export.api import VERSIONS, export
from offramp_export.load import load
from offramp_export.manifest import Failure, Manifest
from offramp_export.progress import Progress
from offramp_export.refusal import NoRoom, Refusal, frames_of, place, summary, user_lines
from offramp_export.request import Request, Trainer
from offramp_export.workspace import DISK_FULL, STAGES, JobConfig, Report, Workspace, meant, to_json

_FRAMES_LOGGED = 20


def run(workspace: Workspace) -> None:
    """Export the workspace's snapshot. Whatever the outcome, `workspace.report` tells it."""
    trainer = Trainer()

    def request() -> Request:
        nonlocal trainer
        config = msgspec.json.decode(workspace.config.read_bytes(), type=JobConfig)
        description = Description.decode((workspace.snapshot / DESCRIPTION).read_bytes())
        trainer = Trainer(description.versions)
        return load(workspace, description, config)

    report = reported(workspace, request)
    if failure := report.failure:
        notes = [note for note in trainer.differing_libraries() if note not in failure.message]
        failure = replace(failure, message=" ".join([failure.message, *notes]))
    workspace.report.write_bytes(to_json(replace(report, failure=failure)))


def reported(workspace: Workspace, request: Callable[[], Request]) -> Report:
    progress = _WrittenProgress(workspace)
    progress.reached(Manifest(versions=VERSIONS))
    progress.enter("rebuild")
    try:
        return progress.report(export(request(), workspace.output, progress))
    except (Exception, SystemExit) as error:
        if cause := error.__cause__ if isinstance(error, Refusal) else error:
            traceback.print_exception(cause, limit=-_FRAMES_LOGGED)
        sys.stderr.flush()
        report, failure = progress.report(progress.manifest), _failure(error)
        failure = replace(failure, message=_without_folders(failure.message, workspace))
        report = replace(report, artifacts=(), weights_as=(), proof=None)
        return replace(report, failure=failure, stage=progress.stage)


class _WrittenProgress(Progress):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def enter(self, stage: str) -> None:
        if stage != self.stage:
            # Truncating would wait for the disk, which may have gigabytes of weights before it.
            self._workspace.stage.touch()
            with self._workspace.stage.open("r+") as file:
                file.write(stage.ljust(max(map(len, STAGES))))
        super().enter(stage)

    def reached(self, manifest: Manifest) -> None:
        super().reached(manifest)
        if manifest.artifacts:
            self._workspace.interim_report.write_bytes(to_json(self.report(manifest)))

    def report(self, manifest: Manifest) -> Report:
        paths = {name: self._workspace.output / name for name in manifest.artifacts}
        aliases = [name for name, path in paths.items() if meant(path) != path]
        return Report(
            artifacts=tuple(name for name in manifest.artifacts if name not in aliases),
            weights_as=tuple(name for name in aliases if name != WEIGHTS),
            warnings=manifest.warnings,
            timings=self.timings(),
            graph_reused=manifest.graph_reused,
            proof=manifest.proof,
            graph_keys=tuple(path.stem for path in self._workspace.new_graph.glob("*.graph")),
            manifest=manifest,
        )


def _without_folders(message: str, workspace: Workspace) -> str:
    """Where this machine keeps the job and its packages means nothing to whoever reads it."""
    for folder in (workspace.root, *site.getsitepackages()):
        message = message.replace(f"{folder}/", "")
    return message


def _failure(error: BaseException) -> Failure:
    cause = error.__cause__ or error
    if isinstance(cause, MemoryError) or "can't allocate memory" in str(cause):
        message = f"The job ran out of memory{place(frames_of(cause))}: {summary(cause)}."
        return Failure("out_of_memory", message, user_lines(cause))
    match error:
        case NoRoom():
            return Failure(DISK_FULL, "The disk is full.")
        case Refusal():
            return Failure(error.code, error.message, error.lines)
        case RebuildError():
            return Failure(error.code, error.message, user_lines(error))
        case SnapshotError():
            return Failure("bad_snapshot", str(error))
    if lines := user_lines(error):
        message = f"The model raised {summary(error)}{place(frames_of(error))}."
        return Failure("forward_failed", message, lines)
    return Failure(
        "internal_error", f"The export raised {summary(error)}. The log has the traceback."
    )


if __name__ == "__main__":
    run(Workspace(Path(sys.argv[1])))
