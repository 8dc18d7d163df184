"""Sees to it that each job has proof: outputs of its own weights, or else an earlier job's.

A job that was sent with outputs is the witness for the later ones, for as long as the model's code
and settings stay the same. Only when there is none is the example run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch import nn

from offramp.remote.status import JobState, JobStatus
from offramp.snapshot.capture.settings import Key, Settings
from offramp.snapshot.format.description import Lineage
from offramp.snapshot.weights.wrappers import inner_module

_MOST_NAMED = _MOST_VARIANTS = 8


class MustRun(Exception):
    """The snapshot has to be taken again, after the example has run."""


class Witness:
    """For one model, and one way of submitting it."""

    def __init__(self) -> None:
        self.job = ""
        self._is_confirmed = self._is_watched = False
        self._since: deque[str] = deque(maxlen=_MOST_NAMED)
        self._settings: Settings | None = None
        self._counters: set[Key] = set()
        """What running the model changes, and so is no setting."""
        self._has_just_run = False
        self._why_none = ""
        self._trusts_samples = True

    def lineage(
        self,
        job: str,
        settings: Settings,
        *,
        is_watched: bool,
        has_outputs: bool,
        are_current: Callable[[], bool],
        why_not_run: str,
    ) -> Lineage:
        """`are_current` reads all the weights, so it is asked only until a witness has passed."""
        changes = settings.changes(self._settings) if self._settings else set()
        has_run, self._has_just_run, self._settings = self._has_just_run, False, settings
        self._is_watched = is_watched
        if has_run:
            self._counters |= changes
        elif changes - self._counters:
            self._forget()
            self._since.clear()

        may_serve = has_outputs and (self._trusts_samples or has_run or bool(why_not_run))
        if not self._is_confirmed and may_serve and are_current():
            lineage = Lineage() if self.job else Lineage(job)
            self.job = self.job or job
        elif self.job:
            lineage = Lineage(self.job, self._is_confirmed, tuple(self._since))
        elif has_run or self._why_none or why_not_run:
            lineage = Lineage(why_none=self._why_none or why_not_run)
        else:
            raise MustRun
        if has_outputs and job != self.job:
            self._since.append(job)
        return lineage

    def note_run(self, problem: str) -> None:
        """`problem` says why running the example gave no result, if it gave none."""
        self._has_just_run, self._why_none = True, problem

    def hear(self, status: JobStatus) -> None:
        """Take note of how a job has ended."""
        code = status.error.code if status.error else ""
        if status.id == self.job and status.state is JobState.SUCCEEDED:
            self._is_confirmed = True
        elif status.id in self._since and status.proof == "trainer":
            self.job, self._is_confirmed = status.id, True
        elif code == "trainer_mismatch" and self._is_watched:
            pass  # The example may well pass where a recorded call did not, so it must not run.
        elif status.id == self.job or (code == "no_proof" and self.job and not self._is_confirmed):
            self._trusts_samples &= code != "no_proof"
            self._forget()

    def _forget(self) -> None:
        self.job, self._is_confirmed, self._why_none = "", False, ""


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
