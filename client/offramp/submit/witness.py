"""Sees to it that each job has proof: outputs of its own weights, or else an earlier job's.

A job that was sent with outputs is the witness for the later ones, for as long as the model's code
and settings stay the same. Only when there is none is the example run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch import nn

from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.capture.settings import Key, ModelSettings
from offramp.snapshot.format.description import Lineage
from offramp.snapshot.weights.wrappers import inner_module

_MOST_NAMED = _MOST_VARIANTS = 8


class MustRun(Exception):
    """The snapshot has to be taken again, after the example has run."""


@dataclass(frozen=True)
class Candidate:
    """What one snapshot could be proved by."""

    job: str
    settings: ModelSettings
    is_watched: bool
    has_outputs: bool
    are_current: Callable[[], bool]
    """It reads all the weights, so it is asked only until a witness has passed."""
    has_run: bool
    """Whether the example has run since the last capture."""
    why_none: str
    """Why the example has given no outputs, or cannot be run."""


class Witness:
    """For one model, and one way of submitting it."""

    def __init__(self) -> None:
        self._job = self._why_none = ""
        self._is_confirmed = self._is_watched = False
        self._since: deque[str] = deque(maxlen=_MOST_NAMED)
        self._settings: ModelSettings | None = None
        self._counters: set[Key] = set()
        """What running the model changes, and so is no setting."""
        self._trusts_samples = True

    def lineage(self, candidate: Candidate, *, insists: bool) -> Lineage:
        """Raises `MustRun` if there is no proof yet, or with `insists` whenever it can run."""
        changes = candidate.settings.changes(self._settings) if self._settings else set()
        self._settings, self._is_watched = candidate.settings, candidate.is_watched
        if candidate.has_run:
            self._counters |= changes
        elif insists or changes - self._counters:
            self._forget()
            self._since.clear()
        self._why_none = candidate.why_none or self._why_none
        can_run = not (candidate.has_run or self._why_none)

        may_serve = candidate.has_outputs and not (
            can_run and (insists or not self._trusts_samples)
        )
        if may_serve and not self._is_confirmed and candidate.are_current():
            lineage = Lineage() if self._job else Lineage(candidate.job)
            self._job = self._job or candidate.job
        elif self._job:
            lineage = Lineage(self._job, self._is_confirmed, tuple(self._since))
        elif can_run:
            raise MustRun
        else:
            lineage = Lineage(why_none=self._why_none)
        if candidate.has_outputs and candidate.job != self._job:
            self._since.append(candidate.job)
        return lineage

    def hear(self, status: JobStatus) -> None:
        """Take note of how a job has ended."""
        code = status.error.code if status.error else ""
        if status.id == self._job and status.state is JobState.SUCCEEDED:
            self._is_confirmed = True
        elif status.id in self._since and status.proof == "trainer":
            self._job, self._is_confirmed = status.id, True
        elif code == "trainer_mismatch" and self._is_watched:
            pass  # The example may well pass where a recorded call did not, so it must not run.
        elif status.id == self._job:
            self._trusts_samples &= code != "no_proof"
            self._forget()
        elif code == "no_proof" and not self._is_confirmed:
            self._forget()

    def _forget(self) -> None:
        self._job, self._is_confirmed, self._why_none = "", False, ""


class Witnesses:
    def __init__(self) -> None:
        self._by_model: WeakKeyDictionary[nn.Module, dict[str, Witness]] = WeakKeyDictionary()

    def of(self, model: nn.Module, variant: str) -> Witness:
        variants = self._by_model.setdefault(inner_module(model), {})
        variants[variant] = witness = variants.pop(variant, None) or Witness()
        if len(variants) > _MOST_VARIANTS:
            del variants[next(iter(variants))]
        return witness

    def hear(self, status: JobStatus) -> None:
        for variants in self._by_model.values():
            for witness in variants.values():
                witness.hear(status)
