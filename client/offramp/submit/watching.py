"""Chooses which of a model's calls to record, and keeps them for the next snapshot."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import recording
from offramp.submit.calls import After, Observer
from offramp.submit.recording import Recorder, Recording, Unrecordable

log = logging.getLogger("offramp")

DEFAULT_COUNT = 4
DEFAULT_BYTES = 64 * 2**20


class Samples:
    """The recorded calls to one method of one model, one for each shape.

    A round is a stretch of calls with the same weights, such as one validation. Each shape is
    recorded when it first comes in a round, while there is room. So are the round's calls number
    2, 4, 8 and so on, since a swap of weights through `.data` cannot be seen to begin a new round.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.count, self.max_bytes = DEFAULT_COUNT, DEFAULT_BYTES
        self.labels: Collection[str] = ()
        self.problem = ""
        """Why the latest call that should have been recorded was not."""
        self.of_example: Recording | None = None
        """The trainer's result for the example that the user wrote."""
        self.watch: weakref.ref[Watch] | None = None
        self._kept: dict[tuple[Hashable, Hashable], Recording] = {}
        self._fresh: set[tuple[Hashable, Hashable]] = set()
        self._example: tuple[Hashable, Hashable] | None = None
        self._calls = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    def end_round(self) -> None:
        self._calls = 0

    def offer(self, model: nn.Module, call: Call) -> After | None:
        """Begin to record a call that is about to be made, if it is wanted. This never raises."""
        try:
            recording.check_recordable(call)
            key = recording.kind_of(call), recording.shapes_of(call)
            if not self._make_room(key):
                return None
            others = sum(kept.nbytes for other, kept in self._kept.items() if other != key)
            recorder = Recorder(
                model, call, self.max_bytes - others, self.max_bytes // self.count // 2
            )
        except Exception as error:
            self._note(error)
            return None

        def finish(result: Any) -> None:
            try:
                self._kept[key] = recorder.finish(self.method, result, self.labels)
                self._fresh.add(key)
            except Exception as error:
                self._note(error)

        return finish

    def example(self) -> Call | None:
        """Its shapes stay the same from one snapshot to the next, so that the graph is reused."""
        fresh = [key for key in self._kept if key in self._fresh] or list(self._kept)
        if self._example not in self._kept or self._example[0] not in {kind for kind, _ in fresh}:
            self._example = next(iter(fresh), None)
        return None if self._example is None else self._kept[self._example].recorded.call

    def keep_result(self, result: Recording) -> None:
        """Take a result that was computed for `example()`, or for the user's own example."""
        if not any(result.recorded.call):
            self.of_example = result
        elif self._example is not None:
            self._kept[self._example] = result

    def for_snapshot(
        self, inventory: Inventory, *, has_example: bool
    ) -> tuple[list[RecordedCall], bool]:
        """The calls to send, the example first, and whether all their outputs are known stale.

        The worker compares each call's checksums with the snapshot's weights, so that `submit` need
        not read them twice. It has no rank's shards, so for those that is done here.
        """
        self.end_round()
        kept = [self.of_example] if has_example and self.of_example else []
        if self.example() is not None:
            assert self._example is not None
            keys = sorted(self._kept, key=lambda key: key != self._example)
            kept += [self._kept[key] for key in keys if has_example or key[0] == self._example[0]]
        attributes = recording.attributes_of(inventory) if kept else {}
        calls = [each.for_snapshot(attributes) for each in kept]
        if not (any(each.checksums for each in kept) and inventory.has_shards):
            return calls, False
        now = Checksums.of(inventory).values()
        holds = [each.checksums is not None and each.checksums.values() == now for each in kept]
        checked = zip(calls, holds, strict=True)
        calls = [
            replace(call, checksums=None) if ok else call.inputs_only() for call, ok in checked
        ]
        return calls, not any(holds)

    def _make_room(self, key: tuple[Hashable, Hashable]) -> bool:
        """Whether to record the round's next call, which has this key."""
        if self._calls == 0:
            self._fresh.clear()
            self._kept = {other: kept.inputs_only() for other, kept in self._kept.items()}
        self._calls += 1
        is_due = self._calls.bit_count() == 1
        if key in self._kept:
            return is_due or key not in self._fresh
        if len(self._kept) < self.count:
            return True
        spare = [other for other in self._kept if other != self._example] or list(self._kept)
        stale = [other for other in spare if other not in self._fresh]
        if not (stale or is_due):
            return False
        victim = stale[0] if stale else spare[-1]
        del self._kept[victim]
        self._fresh.discard(victim)
        return True

    def _note(self, error: Exception) -> None:
        self.problem = str(error) if isinstance(error, Unrecordable) else f"that raised {error!r}"
        log.debug("Offramp: a call was not recorded, because %s.", self.problem)


class Watch:
    """Records some of a model's calls in eval mode, until it is removed.

    Get one from `Exporter.watch`. As a context manager, it is removed at the end of the block.
    """

    def __init__(self, model: nn.Module, samples: Samples) -> None:
        if earlier := samples.watch and samples.watch():
            earlier.remove()
        samples.watch = weakref.ref(self)
        samples.end_round()
        # Weakly, so that a watch ends with its exporter and not only with the model.
        self._samples = weakref.ref(samples)
        self._parameters = list(model.parameters())
        self._writes: int | None = None
        self._observer = Observer(self._before_call)
        self._observer.add(model, samples.method)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A model may hold its own watch, which must not be saved with it.

    def remove(self) -> None:
        """Stop recording, and leave the model as it was. What was recorded stays for `submit`."""
        self._observer.remove()

    def _before_call(self, model: nn.Module, call: Call) -> After | None:
        samples = self._samples()
        if samples is None:
            self.remove()
            return None
        # With gradients on, the model may be training in eval mode, and each step would be a round.
        writes = None if torch.is_grad_enabled() else self._count_writes()
        if self._observer.has_trained or writes != self._writes:
            samples.end_round()
        self._observer.has_trained, self._writes = False, writes
        return samples.offer(model, call)

    def _count_writes(self) -> int:
        return sum(p._version for p in self._parameters if not p.is_inference())
