"""Takes a snapshot: first plans its files, then writes them into memory in one pass."""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from offramp._version import __version__
from offramp.snapshot import packages
from offramp.snapshot.capture import Capturer
from offramp.snapshot.format import samples, tree
from offramp.snapshot.format.assemble import Region, assemble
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


@dataclass(frozen=True)
class Request:
    """What to put into a snapshot beside the weights. By default, nothing."""

    architecture: Architecture | None = None
    inputs: Inputs = field(default_factory=Inputs)
    options: Options = field(default_factory=Options)
    recorded: Sequence[RecordedCall] = ()
    samples_are_stale: bool = False
    files: Mapping[str, bytes] = field(default_factory=dict)

    def for_other_ranks(self) -> Request:
        """Rank 0 describes the model, and the others send only what it cannot know."""
        return Request(options=self.options, samples_are_stale=self.samples_are_stale)

    def requiring_proof(self) -> Request:
        return replace(self, options=msgspec.structs.replace(self.options, require_proof=True))


@dataclass(frozen=True)
class TensorFile:
    header: Header
    tensors: Mapping[str, torch.Tensor]


class Plan:
    """The files of a snapshot, laid end to end. Its tensors are still the live ones."""

    def __init__(
        self,
        tensors: Mapping[str, Mapping[str, torch.Tensor]],
        blobs: Mapping[str, bytes],
        *,
        source_files: tuple[str, ...],
    ) -> None:
        self.tensor_files = {name: TensorFile(header_for(t), t) for name, t in tensors.items()}
        self.source_files = source_files
        self._blobs = blobs
        sizes = {name: file.header.file_size for name, file in self.tensor_files.items()}
        sizes |= {name: len(blob) for name, blob in blobs.items()}
        self.extents: dict[str, Extent] = {}
        self.size = 0
        for name, size in sizes.items():
            self.extents[name] = Extent(self.size, size)
            self.size += size + -size % _PAGE

    def write(self, memory: memoryview) -> None:
        """Copy everything. When this returns, no later change to the model can reach `memory`."""
        targets: list[torch.Tensor] = []
        sources: list[torch.Tensor] = []
        for name, blob in self._blobs.items():
            self.extents[name].of(memory)[:] = blob
        for name, file in self.tensor_files.items():
            region = self.extents[name].of(memory)
            region[: len(file.header.encoded)] = file.header.encoded
            for key, view in views(file.header, region).items():
                targets.append(view)
                sources.append(file.tensors[key])
        _copy(targets, sources)

    @property
    def cuda_device(self) -> torch.device | None:
        """That of the first tensor which is on one."""
        tensors = (t for file in self.tensor_files.values() for t in file.tensors.values())
        return next((tensor.device for tensor in tensors if tensor.is_cuda), None)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    # CUDA copies are queued on the current stream, behind whatever last wrote the tensor, and are
    # awaited once. Returning before they end would let work on another stream overtake them.
    devices = set()
    for target, source in zip(targets, sources, strict=True):
        if source.is_cuda:
            devices.add(source.device)
        # Not under `no_grad`, which a Ctrl-C at the wrong moment would leave switched on.
        target.copy_(source.detach(), non_blocking=source.is_cuda)
    for device in devices:
        torch.cuda.current_stream(device).synchronize()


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


def plan(request: Request, inventory: Inventory | None, held: Weights, capturer: Capturer) -> Plan:
    """Capture the architecture, if there is one, and lay out the files. No tensor is copied."""
    architecture, options = request.architecture, request.options
    inputs = replace(request.inputs, recorded=tuple(c.blank_call() for c in request.recorded))
    frozen = {key: tensor for key, tensor in held.tensors.items() if key in held.frozen}
    trained = {key: tensor for key, tensor in held.tensors.items() if key not in held.frozen}
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions["offramp"] = __version__
    extras: dict[str, torch.Tensor] = {}
    blobs = {published_file(index): data for index, data in enumerate(request.files.values())}
    replaced: dict[str, str] = {}
    source_files: tuple[str, ...] = ()
    input_tree, needed = None, _named_packages(architecture)

    if isinstance(architecture, Captured):
        assert inventory is not None
        capture = capturer.capture(inventory, held, inputs, options.method)
        extras, source_files, blobs[CODE] = capture.extras, capture.source_files, capture.code
        versions |= capture.versions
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
    ).encode()
    files = {
        _FROZEN: frozen,
        WEIGHTS: trained,
        EXTRAS: extras,
        **dict(samples.files(request.recorded)),
    }
    return Plan(
        {name: tensors for name, tensors in files.items() if tensors or name == WEIGHTS},
        blobs,
        source_files=source_files,
    )


def _named_packages(architecture: Architecture | None) -> dict[str, str]:
    match architecture:
        case Transformers():
            return packages.providing(["transformers"]) or {"transformers": ""}
        case Factory(factory):
            return packages.providing([factory.partition(":")[0].partition(".")[0]])
    return {}


def save(
    folder: Path,
    model: nn.Module,
    inputs: Inputs,
    options: Options,
    recorded: Sequence[RecordedCall] = (),
) -> Description:
    """Write a model into `folder` as a worker would find it there, with no server between."""
    inventory = Inventory.of(model)
    request = Request(Captured(), inputs, options, recorded)
    planned = plan(request, inventory, collecting.of_model(inventory), Capturer())
    memory = memoryview(bytearray(planned.size))
    planned.write(memory)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(memory)
        file.flush()
        part = {name: Region(file.fileno(), e.start, e.size) for name, e in planned.extents.items()}
        return assemble([part], folder)
