"""The probes, with what eager PyTorch answers to each."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from offramp.snapshot.nesting import Steps
from offramp.snapshot.options import Axis
from offramp_export.model.flat import FlatModel, as_tuple, copies
from offramp_export.model.signature import Signature, Sizes, Tensors, TensorSpec, narrowed
from offramp_export.model.state import State
from offramp_export.progress import log
from offramp_export.reference import values
from offramp_export.reference.compare import Tolerance
from offramp_export.reference.observe import Observation
from offramp_export.reference.rounding import rounding_slack
from offramp_export.reference.sizes import Boundary, SizePlanner
from offramp_export.reference.values import Kind, Template, Variation
from offramp_export.refusal import Refusal, some, summary

_FIND_SOMETHING = "Give an input for which the model finds something, in check_inputs."
_LOUDER = (10, -1, -10, 100, -100, 1000, -1000)


@dataclass(eq=False)
class Probe:
    name: str
    inputs: Tensors
    outputs: Tensors
    sizes: Sizes
    given: bool = False
    """Whether the user chose it."""
    in_range: bool = True
    """Whether its values lie within the range of the example's."""
    slack: list[Tensor] | None = field(default=None, repr=False)
    replaced: tuple[str, ...] = ()
    """The attributes in which the model put other tensors, at other sizes than the base's."""

    def summary(self) -> ProbeSummary:
        return ProbeSummary(
            self.name, dict(self.sizes), [tuple(each.shape) for each in self.outputs]
        )


class ProbeSummary(Struct, frozen=True):
    """What a later job needs to know of a probe."""

    name: str
    sizes: dict[str, int]
    shapes: list[tuple[int, ...]]
    """Of the outputs."""


class Reference:
    """For one choice of axes. Probes are added as routes need them, and each runs only once."""

    def __init__(
        self,
        flat: FlatModel,
        planner: SizePlanner,
        example: Probe,
        templates: Sequence[Template],
        outputs: Mapping[str, Steps],
        tolerance: Tolerance,
        accepts: Callable[[dict[str, Tensor], dict[str, Tensor]], Any] | None,
        samples: Sequence[Tensors],
        check_state: Callable[[Reference], None],
    ) -> None:
        """`check_state` raises if the probes so far have changed what the model answers."""
        self.flat = flat
        # A model may reduce its inputs at once, but making and copying them is work too.
        planner = replace(planner, work=planner.work + _elements(example.inputs))
        self.planner = planner
        self.signature: Signature = planner.signature
        """As declared, but narrowed where sizes could not be checked."""
        self.example = example
        self.output_names = tuple(outputs)
        self.output_paths = tuple(outputs.values())
        self.tolerance = tolerance
        self.probes = [example]
        self.samples = samples
        """The trainer's recorded inputs, whole."""
        self.accepts = accepts
        """The user's test of a reduced file's outputs, beside those in float32."""
        self.boundaries: list[Boundary] = []
        """Of those that a failing probe lies past, the first is the likeliest cause."""
        self.caveats: list[str] = []
        """The warnings that hold for every file made from this model's traces."""
        self._check_state = check_state
        self._earlier: list[ProbeSummary] | None = None
        self._has_probed_sizes = False
        self._harmless: list[Boundary] = []
        self._templates = templates
        self._by_size: dict[tuple[int, ...], Probe | None] = {
            tuple(example.sizes.values()): example
        }
        self._fresh: Variation = values.fresh
        self.traced = example
        """The probe from which graphs are made, if exporters can take it."""
        self.base = example
        """The probe at whose sizes most others are made."""
        self.base = self.first_accepted(planner.bases()) or example
        if self.base.replaced:
            self.run(self.base.inputs)

    def run(self, inputs: Tensors) -> Tensors:
        """The model's outputs. What it caches for other sizes than the base's is undone.

        Otherwise an answer would depend on the order of the probes, and a trace would keep what the
        last one left. Calls at the base's sizes do add up, which is how a stateful model is found.
        """
        return self._run(inputs)[0]

    def _run(self, inputs: Tensors) -> tuple[Tensors, tuple[str, ...]]:
        if self.signature.sizes_of(inputs) == self.base.sizes:
            return copies(as_tuple(self.flat(*copies(inputs)))), ()
        with State(self.flat.model) as state:
            return copies(as_tuple(self.flat(*copies(inputs)))), state.replaced()

    def caches(self, probe: Probe) -> list[str]:
        """The attributes that the model makes anew at the probe's sizes, and not in every call."""
        return [name for name in probe.replaced if name not in self._always_replaced]

    @cached_property
    def _always_replaced(self) -> tuple[str, ...]:
        with State(self.flat.model) as state:
            self.run(self.base.inputs)
            return state.replaced()

    def probe_values(self) -> None:
        sizes = self.base.sizes
        for name, (applies, variation) in values.VARIATIONS.items():
            if any(map(applies, self._templates)):
                self._try(name, sizes, variation)
        if any(template.kind is Kind.REAL for template in self._templates):
            for name, factor in values.SCALES.items():
                if probe := self._try(name, sizes, values.scaled(factor)):
                    probe.in_range = False
        self._fill_empty_outputs()
        if self._never_filled():
            self.probe_sizes()
        if len(self._never_filled()) == len(self.output_names):
            raise Refusal(
                "bad_outputs",
                "Every output is empty for the example and for all probes, so nothing can be "
                f"compared. {_FIND_SOMETHING}",
            )
        self._check_state(self)  # State such as a running maximum shows only after other inputs.

    def probe_sizes(self) -> None:
        """Add the routine probes of the axes, which every new graph must pass."""
        if not self._has_probed_sizes:
            self._has_probed_sizes = True
            before = len(self.probes)
            for choice in self.planner.choices(self.base.sizes):
                self.first_accepted(choice)
            if len(self.probes) > before:
                self._check_state(self)

    def size_summaries(self) -> list[ProbeSummary]:
        """Of the probes that are there for their sizes."""
        probes = filter(None, self._by_size.values())
        return [probe.summary() for probe in probes if probe not in (self.example, self.base)]

    def take_over(
        self, summaries: Sequence[ProbeSummary], axes: Mapping[str, Axis], caveats: Sequence[str]
    ) -> None:
        """Go by what an earlier job found of the same graph."""
        self._earlier = [*(self._earlier or ()), *summaries]
        for axis in axes.values():
            self._narrow(axis)
        for caveat in caveats:
            self.warn(caveat)

    def warn(self, caveat: str) -> None:
        if caveat not in self.caveats:
            self.caveats.append(caveat)

    def _filled(self, probe: Probe) -> set[str]:
        outputs = zip(self.output_names, probe.outputs, strict=False)
        return {name for name, output in outputs if output.numel()}

    def _never_filled(self) -> list[str]:
        filled = set().union(*map(self._filled, self.probes))
        return [name for name in self.output_names if name not in filled]

    def _fill_empty_outputs(self) -> None:
        """Where the example selects nothing, find values that do, and use them at every size."""
        if len(self._filled(self.example)) == len(self.output_names):
            return
        if not any(template.kind is Kind.REAL for template in self._templates):
            return
        for factor in _LOUDER:
            name, variation = f"values times {factor}", values.scaled(factor)
            known = (probe for probe in self.probes if probe.name == name)
            probe = next(known, None) or self._try(name, self.base.sizes, variation)
            if probe and self._filled(probe) > self._filled(self.example):
                probe.in_range, self._fresh = True, variation
                return

    def warnings(self) -> Iterator[str]:
        """What holds for every file that has passed these probes."""
        yield from self.caveats
        if empty := self._never_filled():
            yield (
                f"The example and all probes leave {some(empty)} empty, so the artifacts' values "
                f"there are unchecked. {_FIND_SOMETHING}"
            )
        for name in self.unchecked_axes():
            axis, size = self.signature.axes[name], self.example.sizes[name]
            is_fixed = axis.min == axis.max == size
            yield (
                f"The axis {name!r} is unchecked: PyTorch accepted no size but {size}, and the "
                f"artifacts {'take that size only' if is_fixed else 'may be wrong at others'}. "
                "Give another size in check_inputs, or leave the axis fixed."
            )

    def first_accepted(self, choice: Iterable[Sizes]) -> Probe | None:
        for sizes in choice:
            key = tuple(sizes[axis] for axis in self.example.sizes)
            if key not in self._by_size:
                name = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
                self._by_size[key] = self._try(name, sizes, self._fresh) or self._try(
                    name, sizes, values.unchanged
                )
            if probe := self._by_size[key]:
                return probe
        return None

    def _inputs(self, name: str, sizes: Sizes, variation: Variation) -> Tensors:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return tuple(
            variation(values.resized(template, spec, self.example.sizes, sizes), generator)
            for template, spec in zip(self._templates, self.signature.inputs, strict=True)
        )

    def _try(self, name: str, sizes: Sizes, variation: Variation) -> Probe | None:
        inputs = self._inputs(name, sizes, variation)
        try:
            outputs, replaced = self._run(inputs)
        except Exception as error:
            if variation is not values.unchanged:  # That is a second try, and says nothing new.
                log(f"PyTorch rejects the probe '{name}': {summary(error)}")
            return None
        if not any(output.numel() and _has_finite(output) for output in outputs):
            log(f"PyTorch gives no finite value for the probe '{name}'.")
            return None
        self.probes.append(Probe(name, copies(inputs), outputs, sizes, replaced=replaced))
        return self.probes[-1]

    def cover(self, boundaries: Iterable[Boundary]) -> None:
        """Probe past each boundary. Where that would cost too much, end the axis there."""
        for boundary in boundaries:
            if any(boundary.adds_nothing_to(known) for known in self.boundaries):
                continue
            must_check = boundary.outside > boundary.inside and not boundary.incidental
            outside, *further = self.planner.past(boundary, self.base.sizes)
            if must_check and not outside and boundary.axis not in self.planner.squared:
                self._measure_growth(boundary.axis)
                outside, *_ = self.planner.past(boundary, self.base.sizes)
            if must_check and not outside:
                self._stop_short_of(boundary)
            probe = self.first_accepted(outside)
            for choice in further if probe or not must_check else further[:1]:
                self.first_accepted(choice)
            self.boundaries.append(boundary.explained(self.caches(probe)) if probe else boundary)
        self.boundaries.sort(key=self._precedence)
        for axis in self.unchecked_axes():
            size = self.example.sizes[axis]
            if any(
                e.axis == axis and e.inside == size < e.outside and not e.others
                for e in self.boundaries
            ):
                self._narrow(Axis(axis, size, size))

    def beyond(self, boundary: Boundary) -> Probe | None:
        """The probe just past a boundary that was covered, if the artifacts take its sizes."""
        probe = self.first_accepted(next(self.planner.past(boundary, self.base.sizes)))
        return probe if probe and self.signature.allows(probe.sizes) else None

    def note_harmless(self, boundary: Boundary) -> None:
        """The model gives the same on both sides of this boundary, so blame it last."""
        self._harmless.append(boundary)
        self.boundaries.sort(key=self._precedence)

    def _precedence(self, boundary: Boundary) -> tuple[bool, bool, bool, int]:
        is_upper = boundary.outside > boundary.inside
        # A single point of several axes counts as a lower boundary, and is the least one crossed.
        order = boundary.outside if is_upper or boundary.others else -boundary.outside
        # Many probes have a smaller batch only to be cheaper.
        return boundary in self._harmless, self.planner.is_batch(boundary.axis), is_upper, order

    def _stop_short_of(self, boundary: Boundary) -> None:
        bounds = boundary.corner or {boundary.axis: boundary.inside}
        for axis, size in bounds.items():
            self._narrow(Axis(axis, max=size))
        beyond = " or ".join(f"{axis!r} exceeds {size}" for axis, size in bounds.items())
        self.warn(
            f"The model may take another path when {beyond}{boundary.where}, which is too large to "
            "check, so the artifacts reject such sizes. To have them checked, use an example "
            "nearer to that size."
        )

    def _measure_growth(self, axis: str) -> None:
        """Tell the planner how the work grows along an axis. Until then it assumes the worst."""
        size = self.example.sizes[axis]
        longer = self.planner.around(self.base.sizes, axis, 2 * size)
        work = []
        for sizes in ({**longer, axis: size}, longer):
            inputs = self._inputs(axis, sizes, values.unchanged)
            try:
                with Observation() as seen:
                    self.run(inputs)
            except Exception:
                return
            work.append(seen.work + _elements(inputs))
        # Doubling the axis doubles the linear part of the work, and quadruples the rest.
        share = max(work[1] / max(work[0], 1) / 2 - 1, -0.45)
        self.planner = replace(self.planner, squared={**self.planner.squared, axis: share})

    def _narrow(self, limit: Axis) -> None:
        axis = narrowed(self.signature.axes[limit.name], limit)
        self.signature = replace(self.signature, axes={**self.signature.axes, axis.name: axis})

    def unchecked_axes(self) -> list[str]:
        """Those of which PyTorch has accepted one size only, though others were tried."""
        seen = self._summaries()
        return [
            axis
            for axis, size in self.example.sizes.items()
            if self._has_probed_sizes or self._earlier is not None
            if all(each.sizes[axis] == size for each in seen)
        ]

    def _summaries(self) -> list[ProbeSummary]:
        return [*(probe.summary() for probe in self.probes), *(self._earlier or ())]

    def for_tracing(self) -> Probe:
        """`traced`, with no dynamic axis of size 1: exporters take that for a broadcast.

        If it selects nothing, a probe that does: the model may have a short cut for that.
        """
        sizes = self.traced.sizes
        grown = [{axis: n if size == 1 else size for axis, size in sizes.items()} for n in (2, 3)]
        probe = self.first_accepted(filter(self.signature.allows, grown)) or self.example
        others = [other for other in self.probes if self.can_be_traced(other)]
        return max((probe, *others), key=lambda candidate: len(self._filled(candidate)))

    def can_be_traced(self, probe: Probe) -> bool:
        """Whether the artifacts take the probe's sizes, and none of them is 1."""
        return 1 not in probe.sizes.values() and self.signature.allows(probe.sizes)

    def slack(self, probe: Probe) -> list[Tensor]:
        if probe.slack is None:
            probe.slack = rounding_slack(lambda: self.run(probe.inputs), probe.outputs)
        return probe.slack

    def outputs(self) -> list[TensorSpec]:
        """The outputs' shapes, as they were seen to follow the axes."""
        probes = [p for p in self._summaries() if len(p.shapes) == len(self.output_names)]
        specs = []
        for index, name in enumerate(self.output_names):
            example = self.example.outputs[index]
            alike = [probe for probe in probes if len(probe.shapes[index]) == example.dim()]
            shape: list[int | str] = []
            for dim, size in enumerate(example.shape):
                seen = [probe.shapes[index][dim] for probe in alike]
                axes = [a for a in self.example.sizes if seen == [p.sizes[a] for p in alike]]
                shape.append(size if len(set(seen)) == 1 else axes[0] if axes else f"{name}_{dim}")
            specs.append(TensorSpec(name, example.dtype, tuple(shape)))
        return specs


def _elements(tensors: Tensors) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _has_finite(output: Tensor) -> bool:
    return bool(output.flatten()[0].isfinite() or output.isfinite().any())
