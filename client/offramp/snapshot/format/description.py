"""`snapshot.json`: what a snapshot's other files mean."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from offramp.errors import SnapshotError
from offramp.snapshot.format.tensorfile import Count, Shape
from offramp.snapshot.options import Options
from offramp.transport import paths

FORMAT_VERSION = 2
"""Format 1 has no `lineage`, no `unrecorded`, no parts and no `labels` in its samples."""

DESCRIPTION = "snapshot.json"
WEIGHTS = "weights.safetensors"
"""The state dict. It may be spread over more files, named `weights-ANYTHING.safetensors`."""
EXTRAS = "extras.safetensors"
"""Every other tensor: example inputs, plain attributes, buffers that are not persistent."""
CODE = "model.pkl"
"""A captured model. Only a job's own process ever loads it."""
FILES = "files"
"""In an assembled snapshot, the folder of the files to publish as they are."""

MAX_DESCRIPTION_BYTES = 128 * 2**20
MAX_FILES = 1000
MAX_FILES_BYTES = 2**30

_JOB_ID = r"^[\w-]{0,64}$"
_SAMPLE_FILE = re.compile(r"sample-[A-Za-z0-9_-]{1,64}\.safetensors")
_PUBLISHED_FILE = re.compile(r"file-[0-9]{1,4}")
_WEIGHTS_FILE = re.compile(r"weights(-[A-Za-z0-9_-]{1,64})?\.safetensors")


def is_weights_file(name: str) -> bool:
    return _WEIGHTS_FILE.fullmatch(name) is not None


def is_sample_file(name: str) -> bool:
    return _SAMPLE_FILE.fullmatch(name) is not None


def published_file(index: int) -> str:
    """The snapshot's file that holds the one which `Description.files` names at this index."""
    return f"file-{index}"


def is_snapshot_file(name: str) -> bool:
    is_numbered = is_weights_file(name) or is_sample_file(name) or _PUBLISHED_FILE.fullmatch(name)
    return name in (DESCRIPTION, EXTRAS, CODE) or bool(is_numbered)


class Extent(Struct, frozen=True):
    """Where one file lies, while a snapshot's files are kept end to end."""

    start: int
    size: int

    def of(self, memory: memoryview) -> memoryview:
        return memory[self.start : self.start + self.size]


class Captured(Struct, frozen=True, tag_field="kind", tag="captured"):
    """The model and its inputs are in `model.pkl`."""


class Factory(Struct, frozen=True, tag_field="kind", tag="factory", forbid_unknown_fields=True):
    """An `architecture` that the worker builds by calling a function, so that no code is sent.

    Attributes:
        factory: The function, as `package.module:function`. The server must allow it.
        arguments: Its keyword arguments, which must be JSON values.
    """

    factory: str
    arguments: dict[str, Any] = {}


class Transformers(
    Struct, frozen=True, tag_field="kind", tag="transformers", forbid_unknown_fields=True
):
    """An `architecture` that the worker builds from a class of the Transformers library.

    Attributes:
        class_name: Such as `"BertModel"`.
        config: The model's config, or the dict of its `config.json`.
    """

    class_name: str
    config: dict[str, Any]


class Layer(Struct, frozen=True, omit_defaults=True):
    """Of a model from another framework. Its tensors have PyTorch's names and layouts."""

    path: str
    kind: Literal["dense", "kernel", "transposed", "table", "norm"]
    settings: dict[str, float | tuple[int, ...]] = {}
    """Those that the file has, under the names of PyTorch's attributes."""


class Twin(Factory, frozen=True, tag="twin"):
    """A factory whose model takes the weights of these layers by their order, and not by name."""

    layers: tuple[Layer, ...] = ()


Architecture = Captured | Factory | Twin | Transformers


class Placement(Struct, frozen=True, omit_defaults=True):
    """Where a rank's shard lies in the whole tensor, which has `shape`.

    The shard is a box with its first corner at `offset`, or else a run of the flattened tensor
    that begins at element `start`.
    """

    shape: Shape
    offset: Shape | None = None
    start: Count = 0


class SampleOutput(Struct, frozen=True, array_like=True):
    """One output of a recorded call. Of each row, only every `stride`th element is stored."""

    path: str
    """Its keys, fields and indices within the result, dotted."""
    shape: Shape
    stride: Annotated[int, Meta(ge=1)]


class Sample(Struct, frozen=True, omit_defaults=True):
    """A call that the trainer recorded. `samples` has the names and contents of its files."""

    outputs: tuple[SampleOutput, ...] = ()
    """Empty if they are not known for these weights."""
    mantissa_bits: Annotated[int, Meta(ge=1, le=52)] = 23
    """Of the coarsest dtype that the trainer may have computed in."""
    is_shortened: bool = False
    """Whether these are only the first rows of the batch."""
    labels: tuple[str, ...] = ()
    """The arguments that may serve only for a loss."""
    had_labels: bool = False
    """Whether labels were taken out of the call, and so perhaps outputs that need them."""
    changed_attributes: tuple[str, ...] = ()
    """The names of modules' flags and numbers that changed between the call and the snapshot."""
    part: str = ""
    """The part that was called, if it was one."""


class Lineage(Struct, frozen=True, omit_defaults=True):
    """Where the proof lies, should the snapshot's own samples give none."""

    witness: Annotated[str, Meta(pattern=_JOB_ID)] = ""
    """An earlier job with this code and these settings, which has the trainer's outputs."""
    is_confirmed: bool = False
    """Whether the trainer has heard that it passed. It may since have been deleted."""
    since: Annotated[tuple[Annotated[str, Meta(pattern=_JOB_ID)], ...], Meta(max_length=64)] = ()
    """The latest jobs after it that had outputs too, oldest first."""
    why_none: str = ""


class Description(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One per rank. Of any rank but 0, only `shards` and `samples_are_stale` are read."""

    format: int
    architecture: Architecture | None = None
    """None for weights alone."""
    options: Options = Options()
    inputs: Any = None
    """For a named architecture, a `tree` over the extras. `inputs.Inputs` has its keys."""
    ties: dict[str, str] = {}
    """Keys of the state dict whose tensor is sent once, under the key that they map to."""
    objects: dict[str, Any] = {}
    """Entries of the state dict that are not plain tensors, each as a `tree` over the weights."""
    shards: dict[str, Placement] = {}
    """The keys of which this rank holds only a part."""
    versions: dict[str, str] = {}
    """Of the trainer's `python`, `torch` and `offramp`, and of libraries that the model uses."""
    packages: dict[str, str] = {}
    """The versions of the distributions that those libraries come from, each empty if unknown."""
    replaced: dict[str, str] = {}
    """The parts of GPU libraries that the captured model lacks, each with what it has instead."""
    files: Annotated[tuple[str, ...], Meta(max_length=MAX_FILES)] = ()
    """The names of the files to publish beside the model."""
    samples: tuple[Sample, ...] = ()
    """One for each of the inputs' `recorded` calls."""
    samples_are_stale: bool = False
    """Whether some rank's shards have changed since the outputs were recorded."""
    unrecorded: str = ""
    """Why a call of the watched model could not be recorded, if one could not."""
    lineage: Lineage | None = None
    """None if the job needs no proof."""

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @staticmethod
    def decode(data: bytes) -> Description:
        try:
            version = msgspec.json.decode(data, type=_Versioned).format
            if not 1 <= version <= FORMAT_VERSION:
                raise SnapshotError(
                    f"The snapshot has format {version}, and this version of Offramp reads up to "
                    f"format {FORMAT_VERSION}. Upgrade the side that is older."
                )
            description = msgspec.json.decode(data, type=Description)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise SnapshotError(f"{DESCRIPTION} is malformed: {error}") from None
        unfit = (n for n in description.files if not paths.is_name(n) or paths.is_offramps(n))
        if (name := next(unfit, paths.clash(description.files))) is not None:
            raise SnapshotError(f"{DESCRIPTION} names the file {name[:200]!r}, which it may not.")
        return description


class _Versioned(Struct):
    format: int
