"""Reads what a job's process left behind, and trusts none of it."""

from __future__ import annotations

import math
import os
import re
import stat
import uuid
from pathlib import Path

import msgspec

from offramp.snapshot.options import MOST_PARTS
from offramp_export.manifest import Failure
from offramp_export.workspace import STAGES, Report, Workspace, graph_files

MAX_REPORT_BYTES = 4 * 2**20
MAX_TEXT = 16_000
MAX_WARNINGS = 50
MAX_ARTIFACTS = 1000
_MAX_GRAPHS = 4 * MOST_PARTS
_MAX_WARNING_TEXT = 2_000


class InvalidOutput(Exception):
    """Its text completes the sentence "The job's process ..."."""


def read_plain(path: Path, limit: int) -> bytes | None:
    """None unless `path` is a regular file of at most `limit` bytes. It never blocks."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        file = os.fstat(descriptor)
        plain = stat.S_ISREG(file.st_mode) and file.st_size <= limit
        return os.read(descriptor, file.st_size) if plain else None
    finally:
        os.close(descriptor)


def read_stage(workspace: Workspace, otherwise: str) -> str:
    stage = (read_plain(workspace.stage, 64) or b"").decode(errors="replace").strip()
    return stage if stage in STAGES else otherwise


def read_report(workspace: Workspace, *, interim: bool = False) -> Report:
    data = read_plain(workspace.interim_report if interim else workspace.report, MAX_REPORT_BYTES)
    if data is None:
        raise InvalidOutput(f"left a report that is no plain file within {MAX_REPORT_BYTES} bytes")
    try:
        report = msgspec.json.decode(data, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidOutput(f"left a malformed report ({clip(str(error), 200)})") from None
    names = (*report.artifacts, *report.weights_as)
    if len(names) > MAX_ARTIFACTS or len(report.graph_keys) > _MAX_GRAPHS:
        raise InvalidOutput("reported more files than a job may have")
    if len(report.weights_as) > _MAX_GRAPHS:
        raise InvalidOutput("reported more names for the weights than a job may have")
    for name in names:
        if not workspace.is_for_artifacts(name):
            raise InvalidOutput(f"reported {name[:200]!r}, which is not the name of an artifact")
    for key in report.graph_keys:
        if not re.fullmatch(r"[0-9a-f]{64}", key):
            raise InvalidOutput(f"reported {key[:200]!r} as the key of its graph")
    for folder in _folders(workspace, report):
        if folder.is_symlink():
            raise InvalidOutput(f"replaced the folder {folder.name} with a link")
    for path in _named_files(workspace, report):
        if not _is_plain(path):
            raise InvalidOutput(f"reported {path.name}, which is missing or not a plain file")
    return _bounded(report)


def remove_all_but(workspace: Workspace, report: Report) -> None:
    """Leaves only the files that `report` names, so that the folder is safe to walk and delete."""
    folders = [workspace.output, *filter(_open_up, _folders(workspace, report))]
    keep = {*_named_files(workspace, report), *folders}
    doomed = [path for folder in folders for path in folder.iterdir() if path not in keep]
    while doomed:
        path = doomed.pop()
        if not _open_up(path):
            path.unlink()
            continue
        # Moving subfolders to the top keeps paths short, however deep the tree is.
        for child in list(path.iterdir()):
            if _open_up(child):
                doomed.append(child.rename(workspace.output / uuid.uuid4().hex))
            else:
                child.unlink()
        path.rmdir()


def clip(text: str, limit: int = MAX_TEXT) -> str:
    # PostgreSQL cannot store a NUL.
    text = text.replace("\0", "")
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"


def _open_up(path: Path) -> bool:
    """Makes a folder ours to empty, whatever mode it was made with. False for anything else."""
    if is_folder := stat.S_ISDIR(path.lstat().st_mode):
        path.chmod(0o700)
    return is_folder


def _named_files(workspace: Workspace, report: Report) -> list[Path]:
    files = [workspace.output / name for name in report.artifacts]
    for key in report.graph_keys:
        files += [workspace.new_graph / name for name in graph_files(key)]
    return files


def _folders(workspace: Workspace, report: Report) -> list[Path]:
    """Those under `output` that hold the named files, the outer ones first."""
    above = {folder for path in _named_files(workspace, report) for folder in path.parents}
    return sorted(above - {workspace.output, *workspace.output.parents})


def _is_plain(path: Path) -> bool:
    try:
        file = path.lstat()
    except OSError:
        return False
    return stat.S_ISREG(file.st_mode) and file.st_nlink == 1 and os.access(path, os.R_OK)


def _bounded(report: Report) -> Report:
    if failure := report.failure:
        code = failure.code if re.fullmatch(r"[a-z0-9_]{1,64}", failure.code) else "failed"
        failure = Failure(code, clip(failure.message), clip(failure.traceback))
    return msgspec.structs.replace(
        report,
        failure=failure,
        stage=report.stage if report.stage in STAGES else "",
        artifacts=tuple(dict.fromkeys(report.artifacts)),
        warnings=tuple(clip(text, _MAX_WARNING_TEXT) for text in report.warnings[:MAX_WARNINGS]),
        timings={
            stage: seconds
            for stage, seconds in report.timings.items()
            if stage in STAGES and 0 <= seconds < math.inf
        },
    )
