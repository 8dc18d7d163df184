"""`offramp verify`: checks a downloaded export on this machine. It needs no torch and no server."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import click

from offramp.cli import display
from offramp.cli.options import json_option
from offramp.errors import IntegrityError, UsageError
from offramp.transport import paths
from offramp_export import manifest
from offramp_export.made_up import Check

_CPU = "CPUExecutionProvider"


class Finding(NamedTuple):
    file: str
    verdict: Literal["passed", "failed", "intact", "absent"]
    detail: str = ""


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--provider", default=_CPU, show_default=True, help="One of onnxruntime's.")
@click.option("--file", "names", multiple=True, help="Only this file. May be repeated.")
@json_option
def verify(folder: Path, provider: str, names: tuple[str, ...], as_json: bool) -> None:
    """Check the digests of the export in FOLDER, and run its ONNX files here.

    Exits with 1 if a file is missing or damaged, or does not give PyTorch's answers.
    """
    folder = folder.resolve()  # `download --follow` may swap it meanwhile.
    if not (folder / manifest.NAME).is_file():
        raise UsageError(f"{folder} has no {manifest.NAME}. Download that with the files.")
    described = manifest.decode((folder / manifest.NAME).read_bytes(), f"in {folder}")
    if not described.files or not all(map(paths.is_name, described.files)):
        raise IntegrityError(f"The {manifest.NAME} in {folder} is not that of an export.")
    if unknown := sorted(set(names) - described.files.keys()):
        raise UsageError(f"The export has no {unknown[0]}. It has {', '.join(described.files)}.")
    needed = (each for name in names for each in described.needed_by(name))
    wanted = list(dict.fromkeys(needed)) or list(described.files)
    findings = {name: _stored(folder, name, described.files[name]) for name in wanted}
    is_whole = all(each.verdict == "intact" for each in findings.values())
    checks = (c for entry in described.formats.values() for c in entry.checks if c.file in findings)
    for name, own in groupby(checks if is_whole else (), lambda check: check.file):
        findings[name] = _replayed(folder, name, list(own), provider)
    passed = all(each.verdict in ("passed", "intact") for each in findings.values())
    if as_json:
        files = [each._asdict() for each in findings.values()]
        display.print_json({"id": described.job_id, "passed": passed, "files": files})
    else:
        display.console().print(display.table(each._asdict() for each in findings.values()))
        click.echo(_summary(list(findings.values()), provider) if passed else "FAILED.")
    sys.exit(0 if passed else 1)


def _summary(findings: Sequence[Finding], provider: str) -> str:
    if count := sum(each.verdict == "passed" for each in findings):
        return f"Passed. {count} file(s) gave PyTorch's answers on {provider}."
    return "The files are intact. None was run, since none is an ONNX file with checks."


def _stored(folder: Path, name: str, listed: manifest.File) -> Finding:
    if not (folder / name).is_file():
        return Finding(name, "absent", "To check only some files, name them with --file.")
    with (folder / name).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != listed.sha256:
            return Finding(name, "failed", "It does not match its digest.")
    return Finding(name, "intact")


def _replayed(folder: Path, name: str, checks: Sequence[Check], provider: str) -> Finding:
    runtime = _runtime(provider)
    try:
        errors = list(_errors(runtime, folder / name, checks, provider))
    except Exception as error:
        return Finding(name, "failed", f"onnxruntime {runtime.__version__} raises: {error}")
    worst, allowed = max(errors, key=lambda pair: pair[0] / pair[1])
    detail = f"Off by {worst:.2g} of PyTorch's outputs, where {allowed:.2g} is allowed."
    return Finding(name, "passed" if worst <= allowed else "failed", detail)


def _errors(
    runtime: Any, path: Path, checks: Sequence[Check], provider: str
) -> Iterator[tuple[float, float]]:
    session = runtime.InferenceSession(path, providers=[provider])
    session.disable_fallback()
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start, and the CPU would have taken its place.")
    for check in checks:
        found = session.run(list(check.outputs), check.feed())
        yield check.error(dict(zip(check.outputs, found, strict=True))), check.allowed


def _runtime(provider: str) -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise UsageError("Install the onnxruntime that you will serve with.") from None
    if provider not in (known := onnxruntime.get_available_providers()):
        raise UsageError(f"This onnxruntime has no {provider}. It has {', '.join(known)}.")
    return onnxruntime
