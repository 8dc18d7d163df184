"""Reads what the storage holds under `runs/`. It changes nothing."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import msgspec

from offramp_export.manifest import Manifest
from offramp_service.db.model import Digest, Job, stored_as
from offramp_service.jobs import manifests
from offramp_service.runs import pointer_objects
from offramp_service.runs.pointer_objects import Target
from offramp_service.storage import Entry, MissingObject, Storage, layout

_THREADS = 8
_MOST_BYTES = 64 * 2**20
"""No manifest or pointer is as large."""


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
    sizes = {name: entry.size for name, entry in stored.items()}
    return [name for name in files if sizes.get(stored_as(files, name)) != files[name].size]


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
        manifest = msgspec.json.decode(data, type=Manifest)
        job = manifests.job_of(manifest, stored[layout.MANIFEST].time)
    except (ValueError, msgspec.DecodeError) as error:
        raise _Incomplete(f"its manifest cannot be read: {error}") from None
    parts = layout.EXPORT_PREFIX.fullmatch(prefix)
    stem = layout.export_stem(manifest.run, manifest.step, manifest.name, manifest.job_id)
    if parts is None or parts["stem"] != stem:
        raise _Incomplete(f"it is a copy: its manifest belongs in {stem}.*/")
    files = {name: Digest(file.sha256, file.size) for name, file in manifest.files.items()}
    if absent := lacking(stored, files):
        raise _Incomplete(f"it lacks the whole of {', '.join(absent)}")
    files[layout.MANIFEST] = Digest(hashlib.sha256(data).hexdigest(), len(data))
    return msgspec.structs.replace(
        job, prefix=prefix, artifacts=files, attempts=int(parts["attempt"])
    )
