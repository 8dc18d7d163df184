"""Which rank this process is, and the id that all ranks give a sharded job. No collectives."""

from __future__ import annotations

import hashlib
import os
import threading
import uuid
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from offramp.upload.ticket import Part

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
    id: Future[str]
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)
    submits: Counter[tuple[str, str]] = field(default_factory=Counter)
    patience: float = _STORE_SECONDS


_launch: _Launch | None = None


def join(run: str, occasion: str) -> tuple[str, Part]:
    """The id of the run's next sharded job on this occasion, and this rank's part in it.

    Raises if the rendezvous store fails. Only the first call asks it, or waits for it.
    """
    global _launch
    if _launch is None or _launch.world is not dist.group.WORLD:
        _launch = _Launch(dist.group.WORLD, _agree_on_id())
    launch = _launch
    launch.submits[run, occasion] += 1
    patience, launch.patience = launch.patience, 0
    name = launch.id.result(patience), run, occasion, launch.submits[run, occasion]
    job_id = hashlib.sha256(repr(name).encode()).hexdigest()[:24]
    return job_id, Part(dist.get_rank(), dist.get_world_size(), launch.nonce)


def _agree_on_id() -> Future[str]:
    """The first rank to ask proposes the launch's id, and the others get that one."""
    store = dist.distributed_c10d._get_default_store()
    # torchrun's store outlives a restart of the ranks.
    key = f"offramp/launch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    answer: Future[str] = Future()

    def ask() -> None:
        try:
            answer.set_result(store.compare_set(key, "", uuid.uuid4().hex).decode())
        except Exception as error:
            answer.set_exception(error)

    # In a thread, because the call ignores its timeout when the store's host is frozen.
    threading.Thread(target=ask, name="offramp-launch", daemon=True).start()
    return answer
