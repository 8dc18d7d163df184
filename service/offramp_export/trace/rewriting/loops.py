"""What a rewritten loop calls while the model is exported."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from offramp.snapshot.nesting import leaves, map_tensors
from offramp_export.internals import require, searched_length, traced_value
from offramp_export.trace import markers
from offramp_export.trace.rewriting.variables import Variables

Watch = Callable[[Iterable[Any]], Variables]


class Names(NamedTuple):
    """A loop's variables."""

    state: list[str]
    """What one turn leaves for the next, or for the code after the loop."""
    collected: list[str]
    """The lists that it appends to, and the tensors of which each turn fills a slice."""
    tested: list[str]
    """The lists of which the function asks whether they are empty."""


class CannotKeep(Exception):
    """The loop does something that one traced turn cannot stand for."""


class Loop:
    """Over a `range`, a `reversed` one, or by `iter` over what may be a result of `nonzero`."""

    def __init__(self, watch: Watch, kind: Any, *arguments: Any) -> None:
        self._watch, self._kind, self._arguments = watch, kind, arguments
        self.is_open = False
        self._length = searched_length(arguments[0]) if kind is iter else None
        is_dynamic = kind is not iter and any(isinstance(each, SymInt) for each in arguments)
        # A body that the example does not run may not be able to run at all.
        self.is_plain = not (self._length or (is_dynamic and range(*map(traced_value, arguments))))

    @property
    def items(self) -> Iterable[Any]:
        items = self._arguments[0] if self._kind is iter else range(*self._arguments)
        return reversed(items) if self._kind is reversed else items

    def turns(self) -> Iterator[Turn]:
        self.is_open = True
        yield from self._turns()
        self.is_open = False

    def _turns(self) -> Iterator[Turn]:
        if self._length:  # Each place that it may have found gets a loop of one turn, or of none.
            for place in range(self._length):
                is_found = (self._arguments[0] == place).any().long()
                yield Turn(self._watch, is_found, 1, _Row([_Place(place)]))
            return
        bounds = self._arguments
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if type(step) is not int:
            raise CannotKeep("its step is dynamic")
        count = torch.sym_max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
        if self._kind is reversed:
            start, step = start + (count - 1) * step, -step
        yield Turn(self._watch, torch.full((), count, dtype=torch.int64), count, None, start, step)


class _Place(int):
    """An element of `nonzero`'s result. It must be a plain number, to pick a submodule."""

    def item(self) -> int:
        return int(self)


class _Row(list[_Place]):
    def item(self) -> int:
        return int(*self)


class Turn:
    """One run of a loop's body, which stands for all."""

    def __init__(
        self, watch: Watch, count: Tensor, most: Any, item: Any, start: Any = 0, step: int = 1
    ) -> None:
        self._watch, self._count, self._most, self._item = watch, count, most, item
        self._start, self._step = start, step
        self.values: dict[str, Any] = {}
        """What the function is to assign to its variables."""

    def enter(self, names: Sequence[list[str]], variables: Mapping[str, Any]) -> None:
        self._names = Names(*names)
        collected = [name for name in self._names.collected if name in variables]
        if self._item is not None:  # With no turn, there would be nothing to collect.
            self._names, collected = Names([*self._names.state, *collected], [], []), []
        if self._names.tested:  # The answer is a branch on the number of turns.
            bool(self._most > 0)
        self._before = {name: variables[name] for name in self._names.state if name in variables}
        self._turn, *state = markers.open_loop(self._count, _tensors(self._before))
        if self._item is None:
            number = self._turn.item()
            require(number >= 0)
            require(number < self._most)
            self._item = self._start + number * self._step
        self.once = [self._item]
        self._collectors = {name: _Collector(variables[name], self._item) for name in collected}
        self.values = _with_tensors(self._before, state) | self._collectors
        self._others = self._watch(variables.values())

    def leave(self, variables: Mapping[str, Any]) -> None:
        if self._others.have_changed():
            raise CannotKeep("it calls something that changes a variable")
        names = dict.fromkeys([*self._before, *self._names.state])
        after = {name: variables[name] for name in names if name in variables}
        for name, before in self._before.items():
            if _skeleton(before) != _skeleton(after[name]):
                raise CannotKeep(f"it changes {name!r}, which is not just tensors")
        steps = [each for collector in self._collectors.values() for each in collector.steps]
        results = iter(markers.close_loop(self._turn, self._most, _tensors(after), steps))
        self.values = _with_tensors(after, results)
        for name, collector in self._collectors.items():
            self.values[name] = collector.filled(results, self._start, self._step)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(values) if isinstance(leaf, Tensor)]


def _with_tensors(values: dict[str, Any], tensors: Iterable[Tensor]) -> dict[str, Any]:
    supply = iter(tensors)
    return dict(map_tensors(values, lambda _: next(supply)))


def _skeleton(value: Any) -> list[tuple[Any, str]]:
    return [
        (at, str(leaf.dtype if isinstance(leaf, Tensor) else leaf)) for at, leaf in leaves(value)
    ]


class _Collector:
    """Stands for a list or a tensor. Carrying either would copy all of it in every turn."""

    def __init__(self, target: Any, index: Any) -> None:
        self._target, self._index = target, index
        self._keys: list[tuple[Any, ...]] = []
        self.steps: list[Tensor] = []

    def append(self, value: Tensor) -> None:
        if self.steps or type(self._target) is not list or not isinstance(value, Tensor):
            raise CannotKeep("it appends more than one tensor to a list")
        self.steps.append(value)

    def __setitem__(self, key: Any, value: Tensor) -> None:
        key = key if isinstance(key, tuple) else (key,)
        others = [part for part in key if part is not self._index]
        if len(key) - len(others) != 1 or any(part not in (..., slice(None)) for part in others):
            raise CannotKeep("it assigns to more than the turn's own slice")
        self._keys.append(key)
        self.steps.append(torch.empty_like(self._target[key]).copy_(value))

    def filled(self, results: Iterator[Tensor], start: Any, step: int) -> Any:
        if isinstance(self._target, list):
            self._target.extend(_Steps(next(results)) for _ in self.steps)
        for key in self._keys:
            at, steps = next(i for i, part in enumerate(key) if part is self._index), next(results)
            dim = at - len(key) if ... in key[:at] else at
            places = start + torch.arange(steps.shape[0]) * step
            self._target.index_copy_(dim, places, steps.movedim(0, dim))
        return self._target


class _Steps:
    """In a list, all that a loop has appended. Only `torch.stack` and `torch.cat` can take it."""

    def __init__(self, stacked: Tensor) -> None:
        self.stacked = stacked

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        if func not in (torch.stack, torch.cat, torch.concat):
            raise CannotKeep(f"its results go to {func.__name__}")
        given: list[Any] = [*args, *(kwargs or {}).values(), 0]
        items, dim = given[:2]

        def block(item: Any) -> Tensor:
            if not isinstance(item, _Steps):
                return item.unsqueeze(dim) if func is torch.stack else item  # type: ignore[no-any-return]
            if func is torch.stack:
                return item.stacked.movedim(0, dim)
            at = dim % (item.stacked.dim() - 1)
            return item.stacked.movedim(0, at).flatten(at, at + 1)

        return torch.cat(list(map(block, items)), dim)
