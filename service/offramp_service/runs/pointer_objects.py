"""A pointer as the storage has it, for readers with no access to the API."""

from __future__ import annotations

import msgspec

from offramp_service.db.model import Job, Move

_FORMAT = 1


class Target(msgspec.Struct, frozen=True):
    job_id: str
    folder: str | None = None
    history: list[Move] = []

    @property
    def stored_history(self) -> bytes | None:
        return msgspec.json.encode(self.history) if self.history else None


def target(job: Job, history: bytes | None = None) -> Target:
    moves = msgspec.json.decode(history or b"[]", type=list[Move])
    # Beside the pointer, so that a copy of the run's folder works wherever it is put.
    return Target(job.id, job.prefix.split("/")[-2] if job.prefix else None, moves)


def encode(job: Job, history: bytes | None) -> bytes:
    contents = {
        "format": _FORMAT,
        "job_id": job.id,
        "run": job.run,
        "step": job.spec.step,
        "folder": target(job).folder,
        "files": {name: msgspec.structs.asdict(each) for name, each in job.artifacts.items()},
        **({"history": msgspec.Raw(history)} if history else {}),
    }
    return msgspec.json.format(msgspec.json.encode(contents)) + b"\n"


def decode(data: bytes) -> Target | None:
    """None if it is some other file."""
    try:
        return msgspec.json.decode(data, type=Target)
    except (msgspec.DecodeError, UnicodeError):
        return None
