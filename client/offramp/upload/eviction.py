"""Which waiting snapshots may be given up when memory or disk runs short, and in what order."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Container, Iterator
from typing import Any

from offramp.upload.submission import Policy, Submission


class SortedKeys:
    """A set of keys that stays in order as it changes, with no pass over all of them."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[Any, ...]] = {}
        self._sorted: list[tuple[Any, ...]] = []

    def __len__(self) -> int:
        return len(self._sorted)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def __getitem__(self, position: int) -> str:
        return str(self._sorted[position][-1])

    def __iter__(self) -> Iterator[str]:
        return (place[-1] for place in self._sorted)

    def put(self, key: str, *order: float) -> None:
        """Add the key, or move it. Keys are sorted by their `order`."""
        self.discard(key)
        self._places[key] = place = (*order, key)
        bisect.insort(self._sorted, place)

    def discard(self, key: str) -> None:
        if (place := self._places.pop(key, None)) is not None:
            del self._sorted[bisect.bisect_left(self._sorted, place)]


class _Series:
    """The snapshots that compete with each other: those of one run, rank, policy and health."""

    def __init__(self, policy: Policy) -> None:
        self.by_age = SortedKeys()
        self.by_loss = SortedKeys()
        self.witnesses = SortedKeys()
        self._policy = policy

    def best(self) -> list[str]:
        places = range(min(self._policy.keep_best or 1, len(self.by_loss)))
        if self._policy.mode_is_guessed:
            return [self.by_loss[end] for place in places for end in (place, -1 - place)]
        return [self.by_loss[place] for place in places]

    def protected(self) -> set[str]:
        return {*self.witness(), *self.best(), self.by_age[-1]} if self.by_age else set()

    def witness(self) -> list[str]:
        """The one on which the newest relies for its proof."""
        return [self.witnesses[-1]] if self.witnesses else []


class Expendable:
    """Of the snapshots added to it, all but each run's newest, best and newest witness."""

    def __init__(self) -> None:
        self.keys = SortedKeys()
        """In the order in which they should go: spare copies, diverged ones, and the oldest."""
        self._order: dict[str, tuple[bool, bool, int]] = {}
        self._series: dict[tuple[object, ...], _Series] = {}

    def add(self, submission: Submission, *, is_spare_copy: bool = False) -> None:
        key, policy = submission.key, submission.policy
        series = self._series.setdefault(_series_of(submission), _Series(policy))
        unsure = series.protected() | {key}
        self._order[key] = not is_spare_copy, not submission.diverged, submission.taken_ns
        series.by_age.put(key, submission.taken_ns)
        if submission.is_witness:
            series.witnesses.put(key, submission.taken_ns)
        if (loss := policy.loss(submission.metrics)) is not None:
            series.by_loss.put(key, loss, submission.taken_ns)
        self._decide(unsure, series)

    def remove(self, submission: Submission) -> None:
        key, series = submission.key, self._series[_series_of(submission)]
        for keys in (series.by_age, series.by_loss, series.witnesses, self.keys):
            keys.discard(key)
        del self._order[key]
        self._decide(series.protected(), series)
        if not series.by_age:
            del self._series[_series_of(submission)]

    def first(
        self, incoming: Submission, but: Container[str], *, or_runner_up: bool = False
    ) -> str | None:
        """The key of the snapshot that should go first to make room for `incoming`.

        Args:
            incoming: It competes with the others, though it has not been added.
            but: Keys to pass over.
            or_runner_up: Failing any other, one that is neither a run's best nor its newest.
        """
        self.add(incoming)
        keys = itertools.chain(self.keys, self._runners_up() if or_runner_up else ())
        first = next((key for key in keys if key != incoming.key and key not in but), None)
        self.remove(incoming)
        return first

    def protected(self) -> Iterator[str]:
        """The others: each run's witness, its best, and then its newest."""
        for series in self._series.values():
            yield from (*series.witness(), *series.best(), series.by_age[-1])

    def _runners_up(self) -> Iterator[str]:
        """The worst of each run first."""
        for series in self._series.values():
            first = {*series.best()[:1], series.by_age[-1]}
            yield from (k for k in (*reversed(series.best()), *series.witness()) if k not in first)

    def _decide(self, keys: set[str], series: _Series) -> None:
        protected = series.protected()
        for key in keys:
            if key in protected:
                self.keys.discard(key)
            else:
                self.keys.put(key, *self._order[key])


def _series_of(submission: Submission) -> tuple[object, ...]:
    return (
        submission.address,
        submission.run,
        submission.rank,
        submission.dry_run,
        submission.local_only,
        submission.policy,
        submission.diverged,
    )
