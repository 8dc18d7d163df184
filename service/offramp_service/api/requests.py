"""Checks what a request holds, and turns it into the service's own types."""

from __future__ import annotations

import base64
import math
import re
import sys
from collections.abc import Sequence

import msgspec

from offramp.snapshot.format.description import is_snapshot_file
from offramp.v1 import export_pb2 as pb
from offramp_service.api.responses import STATES
from offramp_service.base.errors import Invalid
from offramp_service.db.model import BEST, LATEST, Digest, Launch, Part, Policy, Rule, Spec, State

LIMITS = pb.Limits(
    max_chunk_bytes=32 * 2**20,
    max_message_bytes=40 * 2**20,
    max_chunks=2**18,
    max_snapshot_bytes=2**40,
    max_metrics=4096,
    max_world_size=2**16,
    max_page_size=1000,
)
MAX_WAIT_SECONDS = 60

_MAX_FILES = 4096
_MAX_LABEL = 256
_MAX_REASON = 2000
_MAX_UPLOAD_SECONDS = 10**9
_LAST_SECOND = 253_402_300_799  # Of the year 9999, where a Timestamp ends.
_JOB_ID = re.compile(r"[A-Za-z0-9_-]{8,64}")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,127}")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_STATES = {number: state for state, number in STATES.items()}


def quote(text: str) -> str:
    return repr(text) if len(text) <= 80 else f"{text[:80]!r}..."


def name(text: str, what: str = "run name") -> str:
    if not _NAME.fullmatch(text):
        raise Invalid(
            f"{quote(text)} is not a valid {what}. Use at most 128 letters, digits and `._-=+`, "
            "and begin with a letter or a digit."
        )
    return text


def alias(text: str) -> str:
    if text.lower() in (BEST, LATEST):
        raise Invalid(f"The server keeps `{text.lower()}` itself. Choose another alias.")
    return name(text, "alias")


def job_id(text: str) -> str:
    if not _JOB_ID.fullmatch(text):
        raise Invalid(f"{quote(text)} is not a job id: 8 to 64 letters, digits, `-` and `_`.")
    return text


def reference(text: str) -> str:
    """Text that could never name a job is still only a job that is not found."""
    if not text or len(text) > 300 or not text.isprintable():
        raise Invalid(f"{quote(text)} is neither a job's id nor RUN@latest, RUN@best or RUN@ALIAS.")
    return text


def digest(message: pb.Digest) -> Digest:
    if not _SHA256.fullmatch(message.sha256):
        raise Invalid(f"{quote(message.sha256)} is not 64 lower-case hexadecimal digits.")
    _within(message.size, 0, LIMITS.max_chunk_bytes, f"The size of chunk {message.sha256}")
    return Digest(message.sha256, message.size)


def digests(messages: Sequence[pb.Digest]) -> list[Digest]:
    """Each once, in order of appearance."""
    _within(len(messages), 0, LIMITS.max_chunks, "The count of chunks")
    return _one_size_each(list(dict.fromkeys(map(digest, messages))))


def spec(message: pb.JobSpec) -> Spec:
    _within(len(message.metrics), 0, LIMITS.max_metrics, "The count of metrics")
    micros = None
    if message.HasField("submit_time"):
        time = message.submit_time
        _within(time.seconds, 0, _LAST_SECOND, "submit_time's seconds")
        _within(time.nanos, 0, 10**9 - 1, "submit_time's nanos")
        micros = time.seconds * 10**6 + time.nanos // 1000
    return Spec(
        run=name(message.run),
        name=_label(message.name, "The job's name"),
        step=message.step if message.HasField("step") else None,
        metrics={_label(key, "A metric's name"): value for key, value in message.metrics.items()},
        policy=policy(message.policy),
        submit_micros=micros,
        dry_run=message.dry_run,
        launch=Launch(
            _label(message.launch.id, "The launch's id"),
            message.launch.first_step if message.launch.HasField("first_step") else None,
        ),
        pushed=message.pushed,
        skip_superseded=message.policy.skip_superseded,
        promotion=_rule(message.promotion) if message.HasField("promotion") else None,
    )


def _rule(message: pb.Promotion) -> Rule:
    if message.mode not in (pb.MODE_MIN, pb.MODE_MAX):
        raise Invalid("A promotion needs a `mode`.")
    _within(message.max_drop, 0, sys.float_info.max, "max_drop")
    metric, format = _label(message.metric, "The metric"), _label(message.format, "The format")
    return Rule(alias(message.alias), metric, format, message.max_drop, message.mode == pb.MODE_MAX)


def reason(text: str) -> str:
    return _label(text, "The reason")


def policy(message: pb.Policy) -> Policy:
    if message.mode not in (pb.MODE_UNSPECIFIED, pb.MODE_MIN, pb.MODE_MAX):
        raise Invalid(f"{message.mode} is not a mode.")
    value = Policy(
        monitor=_label(message.monitor, "The monitor"),
        maximize=message.mode == pb.MODE_MAX,
        keep_best=message.keep_best if message.HasField("keep_best") else None,
        keep_last=message.keep_last if message.HasField("keep_last") else None,
        mode_is_guessed=message.mode_is_guessed,
    )
    _within(value.keep_best or 0, 0, math.inf, "keep_best")
    _within(value.keep_last or 0, 0, math.inf, "keep_last")
    if value.keep_best is not None and not value.monitor:
        raise Invalid("keep_best needs a `monitor`: the name of the metric to go by.")
    return value


def part(request: pb.CreateJobRequest) -> Part:
    shard = request.shard if request.HasField("shard") else pb.Shard(world_size=1)
    _within(shard.world_size, 1, LIMITS.max_world_size, "world_size")
    _within(shard.rank, 0, shard.world_size - 1, "rank")
    return Part(
        files={} if shard.skip_reason else _files(request.files),
        rank=shard.rank,
        world_size=shard.world_size,
        nonce=_label(shard.nonce, "The nonce"),
        skip_reason=shard.skip_reason[:_MAX_REASON],
    )


def upload_record(request: pb.CreateJobRequest) -> tuple[int, float]:
    _within(request.uploaded_bytes, 0, 64 * LIMITS.max_snapshot_bytes, "uploaded_bytes")
    _within(request.upload_seconds, 0, _MAX_UPLOAD_SECONDS, "upload_seconds")
    return request.uploaded_bytes, request.upload_seconds


def states(numbers: Sequence[int]) -> set[State]:
    if unknown := set(numbers) - _STATES.keys():
        raise Invalid(f"{min(unknown)} is not a job's state.")
    return {state for number, state in _STATES.items() if number in numbers}


def wait_seconds(seconds: float) -> float:
    _within(seconds, 0, math.inf, "timeout_seconds")
    return min(seconds or MAX_WAIT_SECONDS, MAX_WAIT_SECONDS)


def page_size(size: int) -> int:
    _within(size, 0, math.inf, "page_size")
    return min(size or 100, LIMITS.max_page_size)


def page_token(micros: int, key: str) -> str:
    return base64.urlsafe_b64encode(msgspec.msgpack.encode((micros, key))).decode()


def position(token: str) -> tuple[int, str] | None:
    """The reverse of `page_token`."""
    if not token:
        return None
    try:
        micros, key = msgspec.msgpack.decode(base64.urlsafe_b64decode(token), type=tuple[int, str])
        if 0 <= micros < 2**63 and key.isprintable():
            return micros, key
    except (ValueError, msgspec.DecodeError):
        pass
    raise Invalid("The page_token is not one that this server gave out.")


def _files(messages: Sequence[pb.File]) -> dict[str, tuple[Digest, ...]]:
    _within(len(messages), 1, _MAX_FILES, "The count of a snapshot's files")
    _within(sum(len(file.chunks) for file in messages), 0, LIMITS.max_chunks, "The count of chunks")
    files: dict[str, tuple[Digest, ...]] = {}
    for file in messages:
        if not is_snapshot_file(file.name):
            raise Invalid(
                f"A snapshot has no file {quote(file.name)}. Its files are snapshot.json, "
                "weights.safetensors, weights-ANYTHING.safetensors, extras.safetensors, "
                "sample-ANYTHING.safetensors, file-N and model.pkl."
            )
        if file.name in files:
            raise Invalid(f"The snapshot lists {file.name} twice.")
        files[file.name] = tuple(map(digest, file.chunks))
    size = sum(each.size for chunks in files.values() for each in chunks)
    _within(size, 0, LIMITS.max_snapshot_bytes, "The snapshot's size in bytes")
    _one_size_each(Part(files).digests)
    return files


def _one_size_each(distinct: list[Digest]) -> list[Digest]:
    if len({each.sha256 for each in distinct}) < len(distinct):
        raise Invalid("One chunk is listed with two sizes.")
    return distinct


def _label(text: str, what: str) -> str:
    if len(text) > _MAX_LABEL or not text.isprintable():
        raise Invalid(f"{what} must be at most {_MAX_LABEL} printable characters: {quote(text)}.")
    return text


def _within(value: float, least: float, most: float, what: str) -> None:
    if not least <= value <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise Invalid(f"{what} is {value}, and must be {bounds}.")
