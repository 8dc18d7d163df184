"""Probes with large and negative integers, infinities and NaN.

They are kept apart from the others, because a model may not survive them: an integer can be a
number of steps, and NaN may never converge. So each first runs under a guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from offramp_export.internals import OperatorMode
from offramp_export.reference.observe import tensors_in
from offramp_export.reference.reference import Probe, Reference
from offramp_export.reference.values import Kind, classify
from offramp_export.refusal import place

_SECONDS = 1_700_000_000  # Unix time. float32 holds it to within a minute.
_LARGE = 2**24
_MOST_READS = 300
_MOST_APART = 4  # Up to this many inputs get a probe each, so that none hides another's fault.
_CHEAP = 100_000  # Elements computed, up to which NaN is tried in several places.

_NAN_TESTS = frozenset(
    {"isnan", "nan_to_num", "nan_to_num_", "nansum", "nanmedian", "fmax", "fmin"}
)
_CHECKED = frozenset({"embedding", "index", "index_select", "gather", "cat", "copy_", "bucketize"})
_ARITHMETIC = frozenset(
    """
    add sub rsub mul div floor_divide remainder fmod pow neg abs sign sum cumsum prod max min amax
    amin maximum minimum clamp clamp_min clamp_max __lshift__ __rshift__ bitwise_left_shift
    bitwise_right_shift
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Extremes:
    integers: list[Probe]
    with_nan: list[tuple[Probe, str]]
    """Each with the reason why the model is meant to get NaN there, if there is one."""
    meant_for_nan: set[str]
    """The names of those inputs."""


_made: WeakKeyDictionary[Reference, Extremes] = WeakKeyDictionary()


def extremes_of(reference: Reference) -> Extremes:
    """The probes, which are made once for all of a job's artifacts."""
    if reference not in _made:
        integers = [*_large_integers(reference), *_narrow_integers(reference)]
        _made[reference] = Extremes(integers, *_with_nan(reference))
    return _made[reference]


def _large_integers(reference: Reference) -> Iterator[Probe]:
    """Only for a model that computes with them: indices are rejected, and floats are rounded."""
    for group in _groups(reference, Kind.INDEX, (torch.int32, torch.int64)):
        for signed in (True, False):
            guard = _Guard(_is_large)
            probe = _probe(reference, "large integers", group, partial(_timestamps, signed), guard)
            if probe:
                yield from [probe] if guard.computed_integers else []
                break


def _timestamps(signed: bool, example: Tensor, generator: torch.Generator) -> Tensor:
    """Times in seconds, and in milliseconds where they fit."""
    times = _SECONDS + torch.randint(10**6, (example.numel(),), generator=generator)
    # Just short of a round number, a quotient in floating point is rounded up.
    times[::2] = times[::2] // 86_400_000 * 86_400_000 - 1
    if example.dtype == torch.int64:
        times[1::3] *= 1001
    if signed:
        times[2::3] *= -1
    return times.to(example.dtype).view(example.shape)


def _narrow_integers(reference: Reference) -> Iterator[Probe]:
    """Samples and pixels use the whole range of their dtype, though an example may not."""

    def whole_range(example: Tensor, generator: torch.Generator) -> Tensor:
        limits = torch.iinfo(example.dtype)
        drawn = torch.randint(limits.min, limits.max + 1, example.shape, generator=generator)
        return drawn.to(example.dtype)

    for group in _groups(reference, Kind.INDEX, (torch.int8, torch.uint8, torch.int16)):
        probe = _probe(reference, "the whole range", group, whole_range, _Guard(torch.is_tensor))
        yield from [probe] if probe else []


def with_infinity(reference: Reference) -> Iterator[tuple[Probe, list[str]]]:
    """Each with the inputs that it changes. Most models make NaN of one, and then there is none."""
    for group in _groups(reference, Kind.REAL):
        for value, where in product((torch.inf, -torch.inf), _places(reference)):
            guard = _Guard(lambda tensor: not tensor.isfinite().all(), ends_at_nan=True)
            change = partial(_holed, where, value)
            if probe := _probe(reference, str(value), group, change, guard):
                yield probe, [reference.signature.inputs[index].name for index in group]


def _with_nan(reference: Reference) -> tuple[list[tuple[Probe, str]], set[str]]:
    names = [spec.name for spec in reference.signature.inputs]
    calls = [probe.inputs for probe in reference.probes if probe.given]
    given = {name for index, name in enumerate(names) if any(_has_nan(c[index]) for c in calls)}
    probes, meant = [], set(given)
    for group in _groups(reference, Kind.REAL):
        own, made = {names[index] for index in group}, []
        reason = "the example has it" if own & given else ""
        for where in _places(reference):
            guard = _Guard(_has_nan)
            made.append(_probe(reference, "NaN", group, partial(_holed, where, torch.nan), guard))
            reason = f"the model tests for it with {guard.nan_test}" if guard.nan_test else reason
        probes += [(probe, reason) for probe in made if probe]
        meant |= own if reason else set()
    return probes, meant


# Whether a maximum in onnxruntime passes NaN on depends on where in its row the NaN is.
_NAN_PLACES: Sequence[Callable[[int], slice]] = (
    lambda count: slice(count // 2, None, 7),
    lambda count: slice(0, 1),
    lambda count: slice(count - 1, None),
    lambda count: slice(min(1, count - 1), None, 2),
    lambda count: slice(None),
)


def _places(reference: Reference) -> Sequence[Callable[[int], slice]]:
    is_cheap = reference.planner.cost(reference.base.sizes) <= _CHEAP
    return _NAN_PLACES if is_cheap else _NAN_PLACES[:1]


def _holed(where: Callable[[int], slice], value: float, example: Tensor, _: object) -> Tensor:
    holed = example.clone()
    holed.view(-1)[where(holed.numel())] = value
    return holed


def _groups(
    reference: Reference, kind: Kind, dtypes: Sequence[torch.dtype] = ()
) -> list[list[int]]:
    pairs = zip(reference.signature.inputs, reference.example.inputs, strict=True)
    chosen = [
        index
        for index, (spec, tensor) in enumerate(pairs)
        if (not dtypes or tensor.dtype in dtypes) and classify(spec.name, tensor, None).kind is kind
    ]
    return [[index] for index in chosen] if len(chosen) <= _MOST_APART else [chosen]


def _probe(
    reference: Reference,
    what: str,
    group: Sequence[int],
    change: Callable[[Tensor, torch.Generator], Tensor],
    guard: _Guard,
) -> Probe | None:
    base, generator = reference.base, torch.Generator().manual_seed(0)
    inputs = tuple(change(t, generator) if i in group else t for i, t in enumerate(base.inputs))
    try:
        with _NoLists(), guard:
            outputs = reference.run(inputs)
    except Exception:
        return None
    names = ", ".join(reference.signature.inputs[index].name for index in group)
    return Probe(f"{what} in {names}", inputs, outputs, base.sizes, in_range=False)


def _is_large(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool((tensor.double().abs() > _LARGE).any())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and bool(tensor.isnan().any())


class _Unsafe(Exception):
    pass


class _Guard(OperatorMode):
    """Ends a call before an extreme value becomes a size, a count of steps, or an address."""

    def __init__(self, is_extreme: Callable[[Tensor], bool], *, ends_at_nan: bool = False) -> None:
        super().__init__()
        self.computed_integers = False
        self.nan_test = ""
        """The first operator that tested for NaN and found it, with its line."""
        self._ends_at_nan = ends_at_nan
        self._is_extreme = is_extreme
        self._reads = 0

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if name in (
            "_local_scalar_dense",
            "repeat_interleave",
            "bincount",
            "_pack_padded_sequence",
        ):
            self._reads += 1
            if self._reads > _MOST_READS or any(map(_is_large, tensors)):
                raise _Unsafe
        # Other packages' kernels, such as torchvision's roi_align, index with unchecked values.
        # So do some of torch's own, with integers that come beside floats, as `ctc_loss` does.
        unchecked = tensors if operator.namespace not in ("aten", "higher_order") else []
        is_checked = name in _CHECKED or torch.Tag.pointwise in getattr(operator, "tags", ())
        if not is_checked and any(tensor.is_floating_point() for tensor in tensors):
            unchecked = unchecked or [each for each in tensors if not each.is_floating_point()]
        if any(map(self._is_extreme, unchecked)):
            raise _Unsafe
        if name.removesuffix("_") in _ARITHMETIC or name in _ARITHMETIC:
            integers = [t for t in tensors if t.dtype in (torch.int32, torch.int64)]
            self.computed_integers = self.computed_integers or any(map(_is_large, integers))
        self.nan_test = self.nan_test or _nan_test(name, args)
        result = operator(*args, **kwargs)
        is_computed = "empty" not in name and not getattr(operator, "is_view", False)
        if self._ends_at_nan and is_computed and any(map(_has_nan, tensors_in(result))):
            raise _Unsafe
        return result


def _nan_test(name: str, args: Any) -> str:
    is_test = name in _NAN_TESTS or (name in ("eq", "ne") and args[0] is args[1])
    return f"{name}{place()}" if is_test and any(map(_has_nan, tensors_in(args))) else ""


class _NoLists(TorchFunctionMode):
    """These methods give values to Python without running an operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and _is_large(args[0]):
            raise _Unsafe
        return func(*args, **(kwargs or {}))


class NanWatch(OperatorMode):
    """Sees what becomes of NaN in one eager call."""

    def __init__(self) -> None:
        super().__init__()
        self.seen = False
        """Whether any operator took NaN."""
        self.test = ""
        """The first operator that tested for it and found it, with its line."""

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # What `empty` left in memory is only ever overwritten.
        read = (
            args[1:]
            if name in ("copy_", "fill_", "zero_") or getattr(operator, "is_view", False)
            else args
        )
        if any(map(_has_nan, tensors_in(read))):
            self.seen = True
            self.test = self.test or _nan_test(name, args)
        return operator(*args, **kwargs)
