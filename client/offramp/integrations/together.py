"""The few collectives by which the callbacks of all ranks stay in step."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import torch.distributed as dist

from offramp.errors import OfframpError

T = TypeVar("T")

_ROUND_SECONDS = 1.0


def from_rank_zero(value: Any) -> Any:
    if _world_size() == 1:
        return value
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


def raise_together(action: Callable[[], T]) -> T:
    """A rank that raised alone would leave the others waiting in their next collective."""
    outcome: Future[T] = Future()
    _settle(outcome, action)
    return _agree(outcome)


def wait_together(action: Callable[[], T]) -> T:
    """The same for an action that only waits, for however long, and makes no collective.

    NCCL aborts a collective that lasts ten minutes. So the action gets a thread, and the ranks meet
    every second until all are done.
    """
    if _world_size() == 1:
        return action()
    outcome: Future[T] = Future()
    threading.Thread(target=_settle, args=(outcome, action), daemon=True).start()
    return _agree(outcome)


def _settle(outcome: Future[T], action: Callable[[], T]) -> None:
    try:
        outcome.set_result(action())
    except Exception as error:
        outcome.set_exception(error)


def _agree(outcome: Future[T]) -> T:
    while _world_size() > 1:
        is_done = bool(wait([outcome], _ROUND_SECONDS).done)
        failure = outcome.exception() if is_done else None
        states: list[Any] = [None] * _world_size()
        dist.all_gather_object(states, (is_done, failure and str(failure)))
        if failure is not None or all(done and text is None for done, text in states):
            break
        for rank, (_, text) in enumerate(states):
            if text is not None:
                raise OfframpError(f"The export failed on rank {rank}: {text}")
    return outcome.result()


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
