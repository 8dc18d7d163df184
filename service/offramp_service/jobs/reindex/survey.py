"""Reads what the storage holds under `runs/`. It changes nothing."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import msgspec

from offramp_export.workspace import Failure, Proof
from offramp_service.db.model import Digest, Job, Launch, Policy, Spec, State
from offramp_service.runs import pointer_objects
from offramp_service.runs.pointer_objects import Target
from offramp_service.storage import Entry, MissingObject, Storage, layout

_THREADS = 8
_EPOCH = datetime.fromtimestamp(0, UTC)
_MOST_BYTES = 64 * 2**20
"""No manifest or pointer is as large."""

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class _File(msgspec.Struct):
    sha256: str
    size: int


class _Manifest(msgspec.Struct):
    """The fields with defaults came after the first release."""

    format: Literal[1]
    job_id: str
    run: str
    name: str
    step: int | None
    metrics: dict[str, float | Literal["NaN", "Infinity", "-Infinity"]]
    submit_time: _Time
    error: Failure | None
    warnings: tuple[str, ...]
    files: dict[str, _File]
    timings: dict[str, float]
    graph_reused: bool
    proof: Proof | None = None
    order_time: _Time | None = None
    policy: Policy = Policy()
    launch: Launch = Launch()
    series: str | None = None
    pushed: bool = False


@dataclass
class Survey:
    exports: dict[str, list[Job]] = field(default_factory=lambda: defaultdict(list))
    """By job id, each complete attempt that was not known, as the job that it describes."""
    pointers: dict[tuple[str, str], Target] = field(default_factory=dict)
    """By run and name."""
    folders: set[str] = field(default_factory=set)
    """Every prefix that has any object."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """For each unknown folder that is no complete export, why not."""


class _Incomplete(Exception):
    pass


def take(storage: Storage, known: Collection[str]) -> Survey:
    """The folders with the `known` prefixes are not read."""
    folders: dict[str, dict[str, Entry]] = defaultdict(dict)
    pointers = {}
    for entry in storage.entries(f"{layout.RUNS}/"):
        if pointer := layout.POINTER_KEY.fullmatch(entry.key):
            pointers[pointer["run"], pointer["name"]] = entry
        elif export := layout.EXPORT_PREFIX.match(entry.key):
            folders[export[0]][entry.key[export.end() :]] = entry

    survey = Survey(folders=set(folders))
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="survey") as pool:
        unknown = sorted(folders.keys() - known)
        reads = [pool.submit(_read_export, storage, each, folders[each]) for each in unknown]
        for prefix, read in zip(unknown, reads, strict=True):
            try:
                job = read.result()
            except _Incomplete as why:
                survey.passed_over[prefix] = str(why)
            else:
                survey.exports[job.id].append(job)
        contents = pool.map(lambda entry: _read(storage, entry), pointers.values())
        for name, data in zip(pointers, contents, strict=True):
            if target := pointer_objects.decode(data):
                survey.pointers[name] = target
    return survey


def lacking(stored: Mapping[str, Entry], files: Mapping[str, Digest]) -> list[str]:
    """The names of the files that are not stored whole."""
    return [n for n, digest in files.items() if n not in stored or stored[n].size != digest.size]


def _read(storage: Storage, entry: Entry) -> bytes:
    try:
        return storage.get(entry.key) if entry.size <= _MOST_BYTES else b""
    except MissingObject:
        return b""


def _read_export(storage: Storage, prefix: str, stored: Mapping[str, Entry]) -> Job:
    if layout.MANIFEST not in stored:
        raise _Incomplete("it has no manifest")
    data = _read(storage, stored[layout.MANIFEST])
    try:
        manifest = msgspec.json.decode(data, type=_Manifest)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise _Incomplete(f"its manifest cannot be read: {error}") from None
    parts = layout.EXPORT_PREFIX.fullmatch(prefix)
    stem = layout.export_stem(manifest.run, manifest.step, manifest.name, manifest.job_id)
    if parts is None or parts["stem"] != stem:
        raise _Incomplete(f"it is a copy: its manifest belongs in {stem}.*/")
    files = {name: Digest(file.sha256, file.size) for name, file in manifest.files.items()}
    if absent := lacking(stored, files):
        raise _Incomplete(f"it lacks the whole of {', '.join(absent)}")
    files[layout.MANIFEST] = Digest(hashlib.sha256(data).hexdigest(), len(data))
    job = _describe(manifest, stored[layout.MANIFEST].time)
    return msgspec.structs.replace(
        job, prefix=prefix, artifacts=files, attempts=int(parts["attempt"])
    )


def _describe(manifest: _Manifest, written: float) -> Job:
    stated = _micros(manifest.submit_time)
    if manifest.order_time:
        micros = _micros(manifest.order_time)
    else:  # The trainer's clock is all there is, but no job is newer than its files.
        micros = min(stated, int(written * 1e6))
    return Job(
        id=manifest.job_id,
        spec=Spec(
            run=manifest.run,
            name=manifest.name,
            step=manifest.step,
            metrics={name: float(value) for name, value in manifest.metrics.items()},
            policy=manifest.policy,
            submit_micros=stated,
            launch=manifest.launch,
            pushed=manifest.pushed,
        ),
        owner="",
        submit_micros=micros,
        create_time=micros / 1e6,
        finish_time=written,
        state=State.FAILED if manifest.error else State.SUCCEEDED,
        stage="",
        error=manifest.error,
        warnings=manifest.warnings,
        timings=manifest.timings,
        graph_reused=manifest.graph_reused,
        proof=manifest.proof,
        arrived=1,
        holds_snapshot=False,
        series=manifest.series,
        adopted=True,
    )


def _micros(time: datetime) -> int:
    return max(0, (time - _EPOCH) // timedelta(microseconds=1))
