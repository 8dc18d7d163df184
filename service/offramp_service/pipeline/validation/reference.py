"""The probes, with what eager PyTorch answers to each."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from offramp.snapshot.nesting import Steps
from offramp_service.pipeline.journal import Journal
from offramp_service.pipeline.model.flat import FlatModel, as_tuple
from offramp_service.pipeline.model.signature import Signature, Sizes, Tensors, TensorSpec, narrowed
from offramp_service.pipeline.refusal import summary
from offramp_service.pipeline.validation import values
from offramp_service.pipeline.validation.compare import AverageTolerance, Tolerance
from offramp_service.pipeline.validation.observe import Observation
from offramp_service.pipeline.validation.rounding import rounding_slack
from offramp_service.pipeline.validation.sizes import Boundary, SizePlanner
from offramp_service.pipeline.validation.values import Kind, Template, Variation

Check = Callable[[Callable[[Tensors], Tensors], AverageTolerance | None], None]
"""Takes an artifact's runner and any tolerance of its format, and raises a refusal if it fails."""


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


def copies(tensors: Iterable[Tensor]) -> Tensors:
    """Models may write to their inputs, and may return views of their own buffers."""
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


class Reference:
    def __init__(
        self,
        flat: FlatModel,
        planner: SizePlanner,
        example: Probe,
        templates: Sequence[Template],
        outputs: Mapping[str, Steps],
        tolerance: Tolerance,
        journal: Journal,
    ) -> None:
        self.flat = flat
        self.planner = planner
        self.signature: Signature = planner.signature
        """As declared, but narrowed where sizes could not be checked."""
        self.example = example
        self.output_names = tuple(outputs)
        self.output_paths = tuple(outputs.values())
        self.tolerance = tolerance
        self.probes = [example]
        self.checks: list[Check] = []
        """What an artifact must pass besides the probes."""
        self.boundaries: list[Boundary] = []
        self._templates = templates
        self._journal = journal
        self._by_size: dict[tuple[int, ...], Probe | None] = {
            tuple(example.sizes.values()): example
        }
        self.base = self.first_accepted(planner.bases()) or example
        """The probe at whose sizes most others are made."""

    def run(self, inputs: Tensors) -> Tensors:
        return copies(as_tuple(self.flat(*copies(inputs))))

    def add_routine_probes(self) -> None:
        sizes = self.base.sizes
        for name, (applies, variation) in values.VARIATIONS.items():
            if any(map(applies, self._templates)):
                self._try(name, sizes, variation)
        if any(template.kind is Kind.REAL for template in self._templates):
            for name, factor in values.SCALES.items():
                if probe := self._try(name, sizes, values.scaled(factor)):
                    probe.in_range = False
        for choice in self.planner.choices(sizes):
            self.first_accepted(choice)

    def first_accepted(self, choice: Iterable[Sizes]) -> Probe | None:
        for sizes in choice:
            key = tuple(sizes[axis] for axis in self.example.sizes)
            if key not in self._by_size:
                name = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
                self._by_size[key] = self._try(name, sizes, values.fresh) or self._try(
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
            outputs = self.run(inputs)
        except Exception as error:
            if variation is not values.unchanged:  # That is a second try, and says nothing new.
                self._journal.log(f"PyTorch rejects the probe '{name}': {summary(error)}")
            return None
        if not any(output.numel() and _has_finite(output) for output in outputs):
            self._journal.log(f"PyTorch gives no finite value for the probe '{name}'.")
            return None
        self.probes.append(Probe(name, copies(inputs), outputs, sizes))
        return self.probes[-1]

    def cover(self, boundaries: Iterable[Boundary]) -> None:
        """Probe past each boundary. Where that would cost too much, end the axis there."""
        for boundary in boundaries:
            if boundary in self.boundaries:
                continue
            self.boundaries.append(boundary)
            must_check = boundary.outside > boundary.inside and not boundary.incidental
            outside, *further = self.planner.past(boundary, self.base.sizes)
            if must_check and not outside and boundary.axis not in self.planner.squared:
                self._measure_growth(boundary.axis)
                outside, *_ = self.planner.past(boundary, self.base.sizes)
            if must_check and not outside:
                self._stop_short_of(boundary)
            for choice in (outside, *further):
                self.first_accepted(choice)
        for axis in self.unchecked_axes():
            size = self.example.sizes[axis]
            if any(
                e.axis == axis and e.outside == size + 1 and not e.others for e in self.boundaries
            ):
                self._narrow(axis, size, size)

    def _stop_short_of(self, boundary: Boundary) -> None:
        bounds = boundary.corner or {boundary.axis: boundary.inside}
        for axis, size in bounds.items():
            self._narrow(axis, None, size)
        beyond = " or ".join(f"{axis!r} exceeds {size}" for axis, size in bounds.items())
        self._journal.warn(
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
            work.append(seen.work)
        # Doubling the axis doubles the linear part of the work, and quadruples the rest.
        share = max(work[1] / max(work[0], 1) / 2 - 1, 0)
        self.planner = replace(self.planner, squared={**self.planner.squared, axis: share})

    def _narrow(self, axis: str, lowest: int | None, highest: int | None) -> None:
        bounds = narrowed(self.signature.axes[axis], lowest, highest)
        self.signature = replace(self.signature, axes={**self.signature.axes, axis: bounds})

    def unchecked_axes(self) -> list[str]:
        return [
            axis
            for axis, size in self.example.sizes.items()
            if all(probe.sizes[axis] == size for probe in self.probes)
        ]

    def for_tracing(self) -> Probe:
        """The example, with no dynamic axis of size 1: exporters take that for a broadcast."""
        sizes = self.example.sizes
        grown = [{axis: n if size == 1 else size for axis, size in sizes.items()} for n in (2, 3)]
        return self.first_accepted(filter(self.signature.allows, grown)) or self.example

    def slack(self, probe: Probe) -> list[Tensor]:
        if probe.slack is None:
            probe.slack = rounding_slack(lambda: self.run(probe.inputs), probe.outputs)
        return probe.slack

    def outputs(self) -> list[TensorSpec]:
        """The outputs' shapes, as they were seen to follow the axes."""
        probes = [p for p in self.probes if len(p.outputs) == len(self.output_names)]
        specs = []
        for index, name in enumerate(self.output_names):
            example = self.example.outputs[index]
            alike = [probe for probe in probes if probe.outputs[index].dim() == example.dim()]
            shape: list[int | str] = []
            for dim, size in enumerate(example.shape):
                seen = [probe.outputs[index].shape[dim] for probe in alike]
                axes = [a for a in self.example.sizes if seen == [p.sizes[a] for p in alike]]
                shape.append(size if len(set(seen)) == 1 else axes[0] if axes else f"{name}_{dim}")
            specs.append(TensorSpec(name, example.dtype, tuple(shape)))
        return specs


def _has_finite(output: Tensor) -> bool:
    return bool(output.flatten()[0].isfinite() or output.isfinite().any())
