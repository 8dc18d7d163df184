"""Formats whose graph a run converts once, and into which each later job binds its weights."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from offramp_export.cache import store as cache
from offramp_export.cache.proved import Proved
from offramp_export.formats.base import Format, Route
from offramp_export.formats.timing import glance_ms
from offramp_export.model.prepare import named_tensors
from offramp_export.reference.artifact import Runner
from offramp_export.refusal import Refusal

REUSE = "reuse"

_WHATEVER_THE_WEIGHTS = ("conversion_failed", "size_dependent_branch", "value_dependent_branch")


class Skeleton(NamedTuple):
    graph: bytes
    sources: Collection[str]
    """The names of the model's tensors that it lacks."""


class Reusable(Format):
    _has_lapsed = False

    @abstractmethod
    def conversions(self) -> Mapping[str, Route]:
        """The routes that start from the model, best first."""

    @abstractmethod
    def skeleton(self) -> Skeleton | None:
        """The file that has just passed, without its weights. None if they cannot be told apart."""

    @abstractmethod
    def bind(self, graph: bytes, path: Path) -> None:
        """Write a skeleton's file with this model's weights."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.conversion.flat.model)

    @cached_property
    def _earlier(self) -> tuple[bytes, cache.History] | None:
        key, model = self.conversion.key, self.conversion.flat.model
        return cache.load(self.conversion.journal, key.of(self.name), model) if key else None

    def routes(self) -> Mapping[str, Route]:
        if self._earlier is None or self._earlier[1].refusal:
            return self.conversions()
        return {REUSE: partial(self.bind, self._earlier[0]), **self.conversions()}

    def add_probes(self, route: str) -> None:
        if route != REUSE:
            super().add_probes(route)
            return
        assert self._earlier is not None
        journal, proved = self.conversion.journal, self._earlier[1].proved
        assert proved is not None
        if grown := proved.outgrown_by(self.conversion.flat.model):
            self._has_lapsed = True
            journal.log(f"{self.name}: {grown!r} has grown, so every size is probed again.")
        proved.apply(self.conversion.reference, None if grown else journal.turn)

    def passed(self, entry: dict[str, Any], run: Runner) -> None:
        journal, key = self.conversion.journal, self.conversion.key
        entry["reused"] = entry["route"] == REUSE
        if self._earlier and entry["reused"]:
            self._reused(*self._earlier, entry)
        elif key and (skeleton := self.skeleton()):
            journal.reused.append(False)
            rejected = [lost for lost in entry["rejected_routes"] if lost["route"] != REUSE]
            # A compiled graph has both sides of each branch, whatever the example used.
            among = None if entry["route"] == "script" else key.used
            constants = cache.held_by_value(skeleton.sources, self.conversion.flat.model, among)
            history = cache.History(entry["route"], rejected, constants, key.axes)
            entry["latency_ms"] = glance_ms(self.workload(run))
            self._keep(skeleton.graph, replace(history, latency_ms=entry["latency_ms"]))

    def _reused(self, graph: bytes, history: cache.History, entry: dict[str, Any]) -> None:
        assert history.proved is not None
        self.conversion.journal.reused.append(True)
        entry.update(route=history.route, rejected_routes=history.rejected_routes)
        entry["latency_ms"] = history.latency_ms
        here = {probe.name for probe in self.conversion.reference.probes}
        if others := [each.name for each in history.proved.sightings if each.name not in here]:
            entry["checked_earlier"] = {"job_id": history.proved.job, "probes": others}
        if self._has_lapsed:
            self._keep(graph, history)

    def _keep(self, graph: bytes, history: cache.History) -> None:
        journal, key = self.conversion.journal, self.conversion.key
        proved = Proved.of(self.conversion.reference, journal.labels.get("offramp.job", ""))
        if history.proved:  # Only a conversion finds the branches.
            proved = replace(proved, behind_branches=history.proved.behind_branches)
        if key:
            cache.store(journal, key.of(self.name), graph, replace(history, proved=proved))

    def deliver_unless_hopeless(self) -> None:
        """For a format that may be left out. A run finds out only once that it has no route."""
        journal, key = self.conversion.journal, self.conversion.key
        if self._earlier and (history := self._earlier[1]).refusal:
            journal.details["formats"][self.name] = {"rejected_routes": history.rejected_routes}
            raise Refusal("conversion_failed", history.refusal)
        try:
            self.deliver()
        except Refusal as refusal:
            if key and refusal.code in _WHATEVER_THE_WEIGHTS:
                rejected = journal.details["formats"][self.name]["rejected_routes"]
                history = cache.History("", rejected, refusal=refusal.message)
                cache.store(journal, key.of(self.name), b"", history)
            raise
