"""Which rank this process is, and the id that all ranks give a sharded job. No collectives."""

from __future__ import annotations

import hashlib
import os
import threading
import uuid
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
import torch.distributed as dist

from offramp.errors import UsageError
from offramp.upload.submission import Part, Submission

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

# SLURM's comes last: a launcher's children inherit it from the one task that started them all.
_VARIABLES = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_STORE_SECONDS = 30.0


@dataclass(frozen=True)
class Rank:
    number: int
    variable: str | None = None
    """Set where a launcher's variable is the only evidence."""


def detect() -> Rank:
    if dist.is_available() and dist.is_initialized():
        return Rank(dist.get_rank())
    for name in _VARIABLES:
        if os.environ.get(name, "").strip().isdecimal():
            return Rank(int(os.environ[name]), name)
    return Rank(0)


@dataclass
class _Launch:
    """One process group's lifetime, in this process."""

    world: Any
    id: Future[str] = field(default_factory=Future)
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)
    submits: Counter[tuple[str, str]] = field(default_factory=Counter)
    patience: float = _STORE_SECONDS


_launch: _Launch | None = None


def join(submission: Submission) -> Submission:
    """Make a submission this rank's part of a sharded job, under the id that every rank derives.

    Raises if the rendezvous store fails. Only the first call asks it, or waits for it.
    """
    if submission.step is None and not submission.dry_run:
        raise UsageError("A sharded model needs `step=`, by which the ranks find each other.")
    run, occasion = submission.run, "check" if submission.dry_run else str(submission.step)
    global _launch
    if _launch is None or _launch.world is not dist.group.WORLD:
        _launch = _start_launch()
    launch = _launch
    launch.submits[run, occasion] += 1
    patience, launch.patience = launch.patience, 0
    name = launch.id.result(patience), run, occasion, launch.submits[run, occasion]
    job_id = hashlib.sha256(repr(name).encode()).hexdigest()[:24]
    part = Part(dist.get_rank(), dist.get_world_size(), launch.nonce)
    return msgspec.structs.replace(submission, job_id=job_id, part=part)


def launch_id(store: Store, rank: int, nonce: str) -> str:
    """The first rank to ask proposes the id, and the others get that one.

    torchrun's store outlives the ranks, so launches are numbered. Each rank writes its nonce under
    the newest number. If another nonce is there, the rank was restarted, and takes the next one.
    """
    # The count also separates launches in which some rank never wrote its nonce. But each node
    # counts its own restarts, so with several nodes the counts can differ.
    one_node = os.environ.get("GROUP_WORLD_SIZE", "1") == "1"
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else ""
    prefix, generation = f"offramp/{restarts}", 0
    while (
        store.check([f"{prefix}/{generation + 1}/id"])
        or store.compare_set(f"{prefix}/{generation}/{rank}", "", nonce).decode() != nonce
    ):
        generation += 1
    return store.compare_set(f"{prefix}/{generation}/id", "", uuid.uuid4().hex).decode()


def _start_launch() -> _Launch:
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    launch = _Launch(dist.group.WORLD)

    def ask() -> None:
        try:
            launch.id.set_result(launch_id(store, rank, launch.nonce))
        except Exception as error:
            launch.id.set_exception(error)

    # In a thread, because the store ignores its timeout when its host is frozen.
    threading.Thread(target=ask, name="offramp-launch", daemon=True).start()
    return launch
