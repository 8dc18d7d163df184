"""Takes a snapshot: plans its files, and writes them into memory."""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from offramp._version import __version__
from offramp.snapshot import packages
from offramp.snapshot.capture import Capturer
from offramp.snapshot.capture.settings import ModelSettings
from offramp.snapshot.format import held_out, samples, tree
from offramp.snapshot.format.description import (
    CODE,
    DESCRIPTION,
    EXTRAS,
    FORMAT_VERSION,
    WEIGHTS,
    Architecture,
    Captured,
    Description,
    Extent,
    Factory,
    Lineage,
    Transformers,
    published_file,
)
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.format.tensorfile import Header
from offramp.snapshot.format.tensors import header_for, views
from offramp.snapshot.options import Options
from offramp.snapshot.weights import collecting, replacement
from offramp.snapshot.weights.collecting import Weights
from offramp.snapshot.weights.inventory import Inventory

# A file of their own keeps the frozen weights' chunks the same from one snapshot to the next.
_FROZEN = "weights-frozen.safetensors"
_PAGE = 4096

LineageFor = Callable[[ModelSettings], Lineage | None]


@dataclass(frozen=True)
class Request:
    """What to put into a snapshot beside the weights. By default, nothing."""

    architecture: Architecture | None = None
    inputs: Inputs = field(default_factory=Inputs)
    options: Options = field(default_factory=Options)
    recorded: Sequence[RecordedCall] = ()
    samples_are_stale: bool = False
    unrecorded: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)
    held_out: bytes = b""
    """The file of an evaluation's batches."""

    def for_other_ranks(self) -> Request:
        """Rank 0 describes the model, and the others send only what it cannot know."""
        return Request(options=self.options, samples_are_stale=self.samples_are_stale)


@dataclass(frozen=True)
class TensorFile:
    header: Header
    tensors: Mapping[str, torch.Tensor]


class WeightFiles:
    """The first files of a snapshot. Their places are known before the model is captured."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        frozen, trained = weights.split(weights.frozen)
        named = {_FROZEN: frozen, WEIGHTS: trained} if frozen else {WEIGHTS: trained}
        self.files = {name: TensorFile(header_for(each), each) for name, each in named.items()}
        self.headers = [file.header for file in self.files.values()]
        self.extents = _end_to_end({n: file.header.file_size for n, file in self.files.items()})
        self.size = _end(self.extents)

    def targets(self, memory: memoryview) -> dict[str, torch.Tensor]:
        """By key, where each weight goes."""
        places = ((file.header, self.extents[name].of(memory)) for name, file in self.files.items())
        return {key: view for place in places for key, view in views(*place).items()}


class Plan:
    """The files of a snapshot, laid end to end. Its tensors are still the live ones."""

    def __init__(
        self,
        weights: WeightFiles,
        tensors: Mapping[str, Mapping[str, torch.Tensor]],
        blobs: Mapping[str, bytes],
        *,
        source_files: tuple[str, ...],
        withheld: tuple[str, ...],
        lineage: Lineage | None,
    ) -> None:
        self.withheld = withheld
        self.witness = lineage.witness if lineage else ""
        self._others = {name: TensorFile(header_for(t), t) for name, t in tensors.items() if t}
        self.tensor_files = weights.files | self._others
        self.source_files = source_files
        self.blobs = blobs
        sizes = {name: file.header.file_size for name, file in self.tensor_files.items()}
        self.extents = _end_to_end(sizes | {name: len(blob) for name, blob in blobs.items()})
        self.size = _end(self.extents)

    def write(self, memory: memoryview) -> None:
        """Copy all but the weights' values and an evaluation. No later change can reach those."""
        for name in self.blobs.keys() - {held_out.FILE}:
            self.extents[name].of(memory)[:] = self.blobs[name]
        for name, file in self.tensor_files.items():
            self.extents[name].of(memory)[: len(file.header.encoded)] = file.header.encoded
        for name, file in self._others.items():
            for key, view in views(file.header, self.extents[name].of(memory)).items():
                # Not under `no_grad`, which a Ctrl-C at the wrong moment would leave switched on.
                view.copy_(file.tensors[key].detach())

    def write_held_out(self, memory: memoryview) -> None:
        """It cannot change, so any thread may do this later. NumPy lets go of the GIL for it."""
        target = numpy.frombuffer(self.extents[held_out.FILE].of(memory), numpy.uint8)
        target[:] = numpy.frombuffer(self.blobs[held_out.FILE], numpy.uint8)


def _end_to_end(sizes: Mapping[str, int]) -> dict[str, Extent]:
    extents: dict[str, Extent] = {}
    start = 0
    for name, size in sizes.items():
        extents[name] = Extent(start, size)
        start += size + -size % _PAGE
    return extents


def _end(extents: Mapping[str, Extent]) -> int:
    *_, last = extents.values()
    return last.start + last.size


def list_weights(inventory: Inventory | None, state_dict: Mapping[str, Any] | None) -> Weights:
    """The model's weights, or those that replace them. One of the two must be given."""
    if state_dict is None:
        assert inventory is not None
        return collecting.of_model(inventory)
    replacement.check_whole(state_dict)
    if inventory is not None:
        return replacement.replace(inventory, state_dict)
    replacement.check_not_fragments(state_dict)
    return collecting.of_state_dict(replacement.without_wrappers(state_dict))


def plan(
    request: Request,
    inventory: Inventory | None,
    weights: WeightFiles,
    capturer: Capturer,
    lineage_for: LineageFor | None = None,
) -> Plan:
    """Capture the architecture, if there is one, and lay out the files. No tensor is copied."""
    architecture, options, held = request.architecture, request.options, weights.weights
    inputs = replace(request.inputs, recorded=tuple(c.blank_call() for c in request.recorded))
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions["offramp"] = __version__
    extras: dict[str, torch.Tensor] = {}
    blobs = {published_file(index): data for index, data in enumerate(request.files.values())}
    replaced: dict[str, str] = {}
    source_files: tuple[str, ...] = ()
    input_tree, lineage, needed = None, None, _named_packages(architecture)

    if isinstance(architecture, Captured):
        assert inventory is not None
        methods = (each.method for each in (options, *(options.parts or {}).values()))
        capture = capturer.capture(inventory, held, inputs, *methods)
        extras, source_files, blobs[CODE] = capture.extras, capture.source_files, capture.code
        versions |= capture.versions
        lineage = lineage_for(capture.settings) if lineage_for else None
        needed, replaced = packages.providing(capture.libraries), capture.replaced
    elif architecture is not None:

        def store(tensor: torch.Tensor, path: str) -> str:
            collecting.check_copyable(tensor, path)
            extras[key := f"{len(extras)}:{path}"] = tensor
            return key

        input_tree = tree.encode(inputs.to_fields(), "", store)

    blobs[DESCRIPTION] = Description(
        format=FORMAT_VERSION,
        architecture=architecture,
        options=options,
        inputs=input_tree,
        ties=held.ties,
        objects=held.objects,
        shards=held.shards,
        versions=versions,
        packages=needed,
        replaced=replaced,
        files=tuple(request.files),
        samples=tuple(call.sample for call in request.recorded),
        samples_are_stale=request.samples_are_stale,
        unrecorded=request.unrecorded,
        lineage=lineage,
    ).encode()
    others = {EXTRAS: extras, **dict(samples.files(request.recorded))}
    withheld = capturer.withhold_secrets(blobs, inventory)
    blobs |= {held_out.FILE: request.held_out} if request.held_out else {}
    return Plan(
        weights, others, blobs, source_files=source_files, withheld=withheld, lineage=lineage
    )


def _named_packages(architecture: Architecture | None) -> dict[str, str]:
    match architecture:
        case Transformers():
            return packages.providing(["transformers"]) or {"transformers": ""}
        case Factory(factory):
            return packages.providing([factory.partition(":")[0].partition(".")[0]])
    return {}
