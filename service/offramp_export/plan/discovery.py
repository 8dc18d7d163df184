"""Finds the dynamic axes, from the recorded calls and by trying other sizes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from offramp_export.model.flat import as_tuple, copies
from offramp_export.model.signature import Tensors, TensorSpec
from offramp_export.model.state import State
from offramp_export.reference import values
from offramp_export.reference.eager import FirstCall
from offramp_export.reference.values import Kind

Place = tuple[int, int]
"""The position of an input, and one of its dimensions."""
Group = tuple[Place, ...]
"""The places of one axis."""

_MOST_SPLIT = 6
_TRIAL_BATCH = 2


def discover(first: FirstCall, others: Sequence[Tensors]) -> list[Group]:
    """The axes in order of their first place. `others` are more inputs that the model has had."""
    calls = [first.inputs, *others]
    by_sizes: dict[tuple[int, ...], list[Place]] = defaultdict(list)
    for index, tensor in enumerate(first.inputs):
        for dim in range(tensor.dim()):
            by_sizes[tuple(call[index].shape[dim] for call in calls)].append((index, dim))
    trials = _Trials(first)
    found: list[Group] = []
    for sizes, places in by_sizes.items():
        leading = tuple(place for place in places if place[1] == 0)
        if not found and leading and (len(set(sizes)) > 1 or trials.accepts(leading)):
            found.append(trials.use_as_batch(leading))
            places = [place for place in places if place not in leading]
        if len(set(sizes)) > 1 and places:
            found += _varied(trials, tuple(places))
        elif sizes[0] > 1:  # Growing a size of 1 often works by broadcasting, and is not meant.
            found += _smallest_groups(trials, first, places)
    return sorted(found)


class _Trials:
    def __init__(self, first: FirstCall) -> None:
        self._first = first
        self._batch: Group = ()

    def use_as_batch(self, group: Group) -> Group:
        """Later trials have a small batch, which is cheaper."""
        if self._size(group) > _TRIAL_BATCH and self._runs(dict.fromkeys(group, _TRIAL_BATCH)):
            self._batch = group
        return group

    def accepts(self, group: Group, *, both_ways: bool = False) -> bool:
        size = self._size(group)
        batch = dict.fromkeys(self._batch, _TRIAL_BATCH)
        # Convolutional models often take only multiples of their stride. A step of 1 would prove
        # nothing, since a stride can swallow it.
        smaller = [n for n in dict.fromkeys((size // 2, size * 3 // 128 * 32)) if n > 1]
        larger = sorted({2 * size, (size * 5 // 128 + 1) * 32})
        ways = (
            any(self._runs(batch | dict.fromkeys(group, n)) for n in sizes)
            for sizes in (smaller, larger)
            if sizes
        )
        return all(ways) if both_ways else any(ways)

    def _size(self, group: Group) -> int:
        return self._first.inputs[group[0][0]].shape[group[0][1]]

    def _runs(self, sizes: dict[Place, int]) -> bool:
        first, inputs = self._first, []
        before = {str(place): self._size((place,)) for place in sizes}
        after = {str(place): size for place, size in sizes.items()}
        for index, template in enumerate(first.templates):
            dims = enumerate(template.tensor.shape)
            shape = tuple(str((index, d)) if (index, d) in sizes else size for d, size in dims)
            spec = TensorSpec("", template.tensor.dtype, shape)
            inputs.append(values.resized(template, spec, before, after).tensor)
        try:
            with State(first.flat.model):
                outputs = as_tuple(first.flat(*copies(inputs)))
        except Exception:
            return False
        return [t.dim() for t in outputs] == [t.dim() for t in first.outputs.values()]


def _varied(trials: _Trials, places: Group) -> list[Group]:
    """Sizes that moved together are one axis, unless they are one input's, as in square images."""
    by_dim: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        by_dim[place[1]].append(place)
    parts = list(map(tuple, by_dim.values()))
    is_square = len({index for index, _ in places}) < len(places)
    return (
        parts if is_square and all(trials.accepts(p, both_ways=True) for p in parts) else [places]
    )


def _smallest_groups(trials: _Trials, first: FirstCall, places: list[Place]) -> Iterator[Group]:
    """Of places with one size, those that must change together, fewest first."""
    units = _units(first, places)
    for count in range(1, min(len(units), _MOST_SPLIT) + 1):
        # With many places, only single ones are tried, and then all.
        for chosen in (
            combinations(list(units), count) if count == 1 or len(units) <= _MOST_SPLIT else ()
        ):
            group = tuple(sorted(place for unit in chosen for place in unit))
            is_free = all(unit in units for unit in chosen)
            # A part of a group may pass one way by chance, as when a longer mask is cut to size.
            is_part = count < len(units) and len({i for unit in units for i, _ in unit}) > 1
            if is_free and trials.accepts(group, both_ways=is_part):
                units = [unit for unit in units if unit not in chosen]
                yield group
    rest = tuple(sorted(place for unit in units for place in unit))
    if len(units) > _MOST_SPLIT and trials.accepts(rest):
        yield rest


def _units(first: FirstCall, places: list[Place]) -> list[list[Place]]:
    """A mask, positions or an unread input follows the input before it, needed or not."""
    units: list[list[Place]] = []
    for index, dim in places:
        follows = index in first.unread or first.templates[index].kind in (Kind.MASK, Kind.POSITION)
        leader = next(
            (unit for unit in reversed(units) if unit[0][0] != index and unit[0][1] == dim), None
        )
        if follows and leader is not None:
            leader.append((index, dim))
        else:
            units.append([(index, dim)])
    return units
