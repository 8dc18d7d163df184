"""Finding, ordering and paging a run's jobs, as a page's query asks."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from offramp_service.db.records import Logged

T = TypeVar("T")

ROWS = 50
_NEAREST = 10


@dataclass(frozen=True)
class Paged(Generic[T]):
    rows: Sequence[T]
    number: int
    last: int

    @staticmethod
    def of(rows: Sequence[T], asked: int) -> Paged[T]:
        last = max(1, math.ceil(len(rows) / ROWS))
        number = min(max(asked, 1), last)
        return Paged(rows[(number - 1) * ROWS : number * ROWS], number, last)


def matching(jobs: Sequence[Logged], text: str) -> tuple[Sequence[Logged], str]:
    """The jobs of a step, or with the text in their name or id, and a remark on that."""
    if not text:
        return jobs, ""
    if not (number := re.fullmatch(r"(?:step\s*)?(-?\d[\d,_\s]{0,24})", text, re.IGNORECASE)):
        return [job for job in jobs if text.casefold() in f"{job.id} {job.name}".casefold()], ""
    step = int(re.sub(r"[,_\s]", "", number[1]))
    if exact := [job for job in jobs if job.step == step or job.id == text]:
        return exact, ""
    stepped = ((abs(job.step - step), n) for n, job in enumerate(jobs) if job.step is not None)
    nearest = sorted(index for _, index in sorted(stepped)[:_NEAREST])
    return [jobs[index] for index in nearest], f"No job has step {step}. These are the nearest."


def by_value(jobs: Sequence[Logged], name: str, *, highest_first: bool) -> list[Logged]:
    """Those without the value come last."""

    def key(job: Logged) -> tuple[bool, float]:
        value = job.values.get(name, math.nan)
        return (True, 0) if math.isnan(value) else (False, -value if highest_first else value)

    return sorted(jobs, key=key)
