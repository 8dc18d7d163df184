"""The parts of a job's `manifest.json` that the client itself reads."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from offramp.errors import IntegrityError

NAME = "manifest.json"


class Signature(Struct, frozen=True):
    name: str
    dtype: str
    shape: list[int | str | None]


class Earlier(Struct, frozen=True):
    job_id: str
    probes: list[str]


class Format(Struct, frozen=True):
    file: str | None = None
    route: str | None = None
    max_abs_error: float | None = None
    tolerance_used: float | None = None
    """The worst error over the error allowed there. Up to 1 passes."""
    probes: int = 0
    size: int | None = None
    latency_ms: float | None = None
    checked_earlier: Earlier | None = None


class Manifest(Struct, frozen=True):
    inputs: list[Signature] = []
    outputs: list[Signature] = []
    formats: dict[str, Format] = {}


def decode(data: bytes, job_id: str) -> Manifest:
    try:
        return msgspec.json.decode(data, type=Manifest)
    except msgspec.DecodeError as error:
        raise IntegrityError(f"The {NAME} of job {job_id} is malformed: {error}") from None
