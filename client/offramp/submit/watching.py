"""Chooses which of a model's calls to record, and keeps them for the next snapshot."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.wrappers import inner_module, located, walk
from offramp.submit import recording
from offramp.submit.calls import After, Observer
from offramp.submit.recording import Recorder, Recording, Unrecordable

log = logging.getLogger("offramp")

DEFAULT_COUNT = 4
DEFAULT_BYTES = 64 * 2**20
_MOST_FURTHER = 12

Key = tuple[frozenset[Hashable], recording.Shapes]
"""What a call shows of its arguments, and its tensors' shapes."""


class Samples:
    """The recorded calls to one method of one model, one for each shape.

    A round is a stretch of calls with the same weights, such as one validation. Each shape is
    recorded when it first comes in a round, while there is room. So are the round's calls number
    2, 4, 8 and so on, since a swap of weights through `.data` cannot be seen to begin a new round.

    A call that shows something new is always recorded, and stays while no other shows that: a
    tensor that the others lack, another flag or text, or a second value for a number.
    """

    def __init__(self, method: str) -> None:
        self.method = method
        self.count, self.max_bytes = DEFAULT_COUNT, DEFAULT_BYTES
        self.labels: Collection[str] = ()
        self.adapt: Callable[[Call], Call] = lambda call: call
        """Gives the form in which a call is recorded, which must have the same result."""
        self.problem = ""
        """Why the latest call that should have been recorded was not."""
        self.of_example: Recording | None = None
        """The result of running an example that is not among the recorded calls."""
        self.watch: weakref.ref[_Listener] | None = None
        self._kept: dict[Key, Recording] = {}
        self._fresh: set[Key] = set()
        self._example: Key | None = None
        self._first_numbers: dict[Hashable, float] = {}
        self._calls = 0

    def __bool__(self) -> bool:
        return bool(self._kept)

    @property
    def is_watched(self) -> bool:
        listener = self.watch() if self.watch else None
        return listener is not None and listener.is_active

    @property
    def has_outputs(self) -> bool:
        return any(kept.recorded.outputs for kept in self._kept.values())

    def first_inputs(self) -> list[torch.Tensor]:
        return [kept.recorded.tensors[0] for kept in self._kept.values()]

    def end_round(self) -> None:
        self._calls = 0

    def clear(self) -> None:
        self._kept, self._first_numbers, self.problem = {}, {}, ""
        self.end_round()

    def offer(self, model: nn.Module, call: Call) -> After | None:
        """Begin to record a call that is about to be made, if it is wanted. This never raises."""
        if recording.is_step_of_generation(call):
            return None
        try:
            recording.check_recordable(call := self.adapt(call))
            key = self._key(recording.without_text(call, model))
            if not self._make_room(key):
                return None
            others = sum(kept.nbytes for other, kept in self._kept.items() if other != key)
            recorder = Recorder(
                model, call, self.max_bytes - others, self.max_bytes // self.count // 2
            )
            before = recording.attributes_of(Inventory.of(model))
        except Exception as error:
            self._note(error)
            return None

        def finish(result: Any) -> None:
            try:
                recorded, now = (
                    recorder.recorded(self.method, result, self.labels),
                    Inventory.of(model),
                )
                # A wrapper's own mode does not count: DeepSpeed's `eval` leaves it as it is.
                if any(each[-1].training for _, each in walk(located(model, self.method)[0])):
                    recorded = recorded.inputs_only()
                self._kept[key] = Recording.of(recorded, now, before)
                self._fresh.add(key)
            except Exception as error:
                self._note(error)

        return finish

    def example(self) -> Call | None:
        """One with the most inputs. It stays the same if it can, so that the graph is reused."""
        fullest = self._fullest()
        if self._example not in fullest:
            self._example = next((key for key in fullest if key in self._fresh), None)
            self._example = self._example or next(iter(fullest), None)
        return None if self._example is None else self._kept[self._example].recorded.call

    def keep_result(self, result: Recording, *, is_example: bool) -> None:
        """Take a result that was computed for `example()`, or else for another call."""
        if is_example and self._example is not None:
            self._kept[self._example] = result
        else:
            self.of_example = result

    def proving(self, written: Call | None, *, any_shape: bool) -> list[Recording]:
        """Those with outputs that the files can be compared with, if the weights are the same."""
        keys = self._fullest()
        if written is not None:
            wanted = sorted(shape for _, shape in recording.shapes_of(written))
            keys = [key for key in self._kept if _has(key, wanted, any_shape=any_shape)]
        found = filter(None, (self.of_example, *(self._kept[key] for key in keys)))
        return [each for each in found if each.checksums and not each.recorded.is_only_loss]

    def for_snapshot(
        self, inventory: Inventory, written: Call | None
    ) -> tuple[list[RecordedCall], bool]:
        """The calls to send, the example first, and whether all their outputs are known stale.

        The worker compares each call's checksums with the snapshot's weights, so that `submit` need
        not read them twice. It has no rank's shards, so for those that is done here.
        """
        self.end_round()
        self.example()
        kept = [self._kept[key] for key in sorted(self._kept, key=lambda key: key != self._example)]
        if self.of_example and (written or any(self.of_example.recorded.call)):
            kept.append(self.of_example)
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

    def _fullest(self) -> list[Key]:
        counts = {key: len(kept.recorded.tensors) for key, kept in self._kept.items()}
        return [key for key, count in counts.items() if count == max(counts.values())]

    def _key(self, call: Call) -> Key:
        def trait(place: Hashable, form: Any) -> Hashable:
            if type(form) is float:  # Two values show that a number varies.
                return place, form == self._first_numbers.setdefault(place, form)
            return place, form

        forms = recording.forms_of(call).items()
        return frozenset(trait(*each) for each in forms), recording.shapes_of(call)

    def _make_room(self, key: Key) -> bool:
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

        def shows_more(candidate: Key) -> bool:
            others = (other[0] for other in (*self._kept, key) if other != candidate)
            return not candidate[0] <= frozenset().union(*others)

        is_new, spare = shows_more(key), [other for other in self._kept if not shows_more(other)]
        if is_new and not spare and len(self._kept) < self.count + _MOST_FURTHER:
            return True
        if is_new and not spare:
            self.problem = f"its flags and texts take more than {len(self._kept)} forms"
            spare = [other for other in self._kept if other not in self._fresh]
        spare = [other for other in spare if other != self._example] or spare
        stale = [other for other in spare if other not in self._fresh]
        if not (stale or (spare and (is_due or is_new))):
            return False
        victim = stale[0] if stale else spare[-1]
        del self._kept[victim]
        self._fresh.discard(victim)
        return True

    def _note(self, error: Exception) -> None:
        self.problem = str(error) if isinstance(error, Unrecordable) else f"that raised {error!r}"
        log.debug("Offramp: a call was not recorded, because %s.", self.problem)


def _has(key: Key, shapes: list[torch.Size], *, any_shape: bool) -> bool:
    own = sorted(shape for _, shape in key[1])
    return sorted(map(len, own)) == sorted(map(len, shapes)) if any_shape else own == shapes


class Watched:
    """The samples of some models, for as long as each model lives."""

    def __init__(self) -> None:
        self._samples = weakref.WeakKeyDictionary[nn.Module, dict[str, Samples]]()
        self.parts = weakref.WeakKeyDictionary[nn.Module, Any]()
        """Those that a model was watched with."""

    def of(self, model: nn.Module, method: str) -> Samples:
        by_method = self._samples.setdefault(inner_module(model), {})
        return by_method.setdefault(method, Samples(method))

    def find(self, model: Any, method: str | None) -> Samples | None:
        """With no method named, those of `forward`, or else of the one method that is watched."""
        if not isinstance(model, nn.Module):
            return None
        by_method = self._samples.get(inner_module(model), {})
        only = next(iter(by_method)) if len(by_method) == 1 else "forward"
        return by_method.get(method or only)


class Watch:
    """Records some of a model's calls in eval mode, until it is removed.

    Get one from `Exporter.watch`. As a context manager, it is removed at the end of the block.
    """

    def __init__(self, model: nn.Module, samples: Samples | Iterable[Samples]) -> None:
        listed = [samples] if isinstance(samples, Samples) else samples
        self._listeners = [_Listener(model, each) for each in listed]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A model may hold its own watch, which must not be saved with it.

    def remove(self) -> None:
        """Stop recording, and leave the model as it was. What was recorded stays for `submit`."""
        for listener in self._listeners:
            listener.remove()


class _Listener:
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
        self.is_active = True

    def remove(self) -> None:
        self.is_active = False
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
