"""One job, from the workspace's input to its report."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable

import msgspec

from offramp.errors import RebuildError, SnapshotError
from offramp.snapshot.format.description import DESCRIPTION, Description
from offramp_export.api import VERSIONS, export_model
from offramp_export.journal import Journal
from offramp_export.load import build
from offramp_export.refusal import NoRoom, Refusal, frames_of, place, summary, user_lines
from offramp_export.trainer import Trainer
from offramp_export.workspace import DISK_FULL, Failure, JobConfig, Report, Workspace, to_json

_FRAMES_LOGGED = 20


def run(workspace: Workspace) -> None:
    """Export the workspace's snapshot. Whatever the outcome, `workspace.report` tells it."""
    trainer = Trainer()

    def work(journal: Journal) -> None:
        nonlocal trainer
        config = msgspec.json.decode(workspace.config.read_bytes(), type=JobConfig)
        description = Description.decode((workspace.snapshot / DESCRIPTION).read_bytes())
        trainer = Trainer(description.versions)
        journal.labels, journal.turn = config.labels, config.turn
        model, inputs, trainer = build(workspace.snapshot, description, config, journal)
        export_model(model, inputs, description.options, journal, trainer)

    report = reported(workspace, work)
    if failure := report.failure:
        notes = [n for n in trainer.differing_libraries().values() if n not in failure.message]
        failure = msgspec.structs.replace(failure, message=" ".join([failure.message, *notes]))
    workspace.report.write_bytes(to_json(msgspec.structs.replace(report, failure=failure)))


def reported(workspace: Workspace, work: Callable[[Journal], None]) -> Report:
    journal = Journal(workspace)
    journal.details["versions"] = dict(VERSIONS)
    journal.enter("rebuild")
    try:
        work(journal)
    except (Exception, SystemExit) as error:
        if cause := error.__cause__ if isinstance(error, Refusal) else error:
            traceback.print_exception(cause, limit=-_FRAMES_LOGGED)
        sys.stderr.flush()
        return journal.report(_failure(error))
    return journal.report()


def _failure(error: BaseException) -> Failure:
    cause = error.__cause__ or error
    if isinstance(cause, MemoryError) or "can't allocate memory" in str(cause):
        message = f"The job ran out of memory{place(frames_of(cause))}: {summary(cause)}."
        return Failure("out_of_memory", message, user_lines(cause))
    match error:
        case NoRoom():
            return Failure(DISK_FULL, "The worker's disk is full.")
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
