"""Formats whose graph a run converts once, and into which each later job binds its weights."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor, nn

from offramp_export.cache import store
from offramp_export.cache.proved import Proved
from offramp_export.cache.store import CachedGraph, History
from offramp_export.formats.base import Format, Route
from offramp_export.manifest import CheckedEarlier, FormatEntry, RejectedRoute
from offramp_export.model.tensors import named_tensors
from offramp_export.progress import log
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
    def model(self) -> nn.Module:
        """The module by whose names the graph knows its weights."""
        return self.conversion.flat.model

    @property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.model)

    @property
    def settings(self) -> str:
        """What the graph depends on besides the example's call."""
        return ""

    @property
    def _key(self) -> str | None:
        key = self.conversion.key
        return key.of(self.name + self.settings) if key else None

    @cached_property
    def earlier(self) -> CachedGraph | None:
        key = self._key
        return store.load(self.conversion.request.graphs, key, self.model) if key else None

    def routes(self) -> Mapping[str, Route]:
        if self.earlier is None or self.earlier.history.refusal:
            return self.conversions()
        return {REUSE: partial(self.bind, self.earlier.graph), **self.conversions()}

    def add_probes(self, route: str) -> None:
        if route != REUSE:
            super().add_probes(route)
            return
        proved = self.earlier and self.earlier.history.proved
        assert proved is not None
        if grown := proved.outgrown_by(self.conversion.flat.model):
            self._has_lapsed = True
            log(f"{self.name}: {grown!r} has grown, so every size is probed again.")
        turn = None if grown else self.conversion.request.config.turn
        proved.apply(self.conversion.reference, turn)

    def describe(self, entry: FormatEntry, run: Runner) -> FormatEntry:
        if self.earlier is None or entry.route != REUSE:
            return replace(entry, reused=False)
        history = self.earlier.history
        assert history.proved is not None
        here = {probe.name for probe in self.conversion.reference.probes}
        others = [each.name for each in history.proved.probes if each.name not in here]
        return replace(
            entry,
            reused=True,
            route=history.route,
            rejected_routes=history.rejected_routes,
            latency_ms=history.latency_ms,
            checked_earlier=CheckedEarlier(history.proved.job, others) if others else None,
        )

    def graph_to_keep(self, entry: FormatEntry) -> CachedGraph | None:
        conversion, name = self.conversion, self._key
        if not (conversion.key and name) or (entry.reused and not self._has_lapsed):
            return None
        proved = Proved.of(conversion.reference, conversion.request.config.job)
        if self.earlier and self.earlier.history.proved and entry.reused:
            # Only a conversion finds the branches.
            proved = replace(proved, behind_branches=self.earlier.history.proved.behind_branches)
            return self.earlier._replace(history=replace(self.earlier.history, proved=proved))
        if (skeleton := self.skeleton()) is None:
            return None
        # A compiled graph has both sides of each branch, whatever the example used.
        knows_use = entry.route != "script" and self.model is conversion.flat.model
        among = conversion.key.used if knows_use else None
        history = History(
            entry.route or "",
            [each for each in entry.rejected_routes or () if each.route != REUSE],
            store.held_by_value(skeleton.sources, self.model, among),
            conversion.key.axes,
            proved,
            entry.latency_ms,
        )
        return CachedGraph(name, skeleton.graph, history)

    def refusal_to_keep(self, refusal: Refusal, routes: list[RejectedRoute]) -> CachedGraph | None:
        if (name := self._key) is None or refusal.code not in _WHATEVER_THE_WEIGHTS:
            return None
        return CachedGraph(name, b"", History("", routes, refusal=refusal.message))
