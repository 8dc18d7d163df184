"""Reads the weights out of a `torch.distributed.checkpoint` folder, in one process."""

from __future__ import annotations

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from offramp.checkpoints import locate
from offramp.errors import SnapshotError

METADATA = ".metadata"

_METADATA_CLASSES = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata\.[A-Z_][A-Za-z_]+|filesystem\._StorageInfo)"
    r"|torch\.Size|torch\.serialization\._get_layout|pathlib\.(_local\.)?PosixPath"
    r"|collections\.OrderedDict"
)


def read(folder: Path, key: str | None) -> dict[str, Any]:
    metadata = _read_metadata(folder / METADATA)

    class Reader(FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata  # The stock reader would unpickle it with no restriction.

    # Only tensors are read: any other entry is a pickle. Until filled, these take no memory.
    flat = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)
    }
    nested: dict[Any, Any] = {}
    for name in metadata.state_dict_metadata:
        *parents, last = (metadata.planner_data or {}).get(name, (name,))
        if name in flat or "param_groups" in parents:  # By which an optimizer is recognized.
            node = nested
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = flat.get(name)
    chosen = locate.weights(nested, folder, key)
    wanted = {id(tensor) for tensor in chosen.values()}
    try:
        with warnings.catch_warnings(action="ignore"):
            state = {name: tensor for name, tensor in flat.items() if id(tensor) in wanted}
            load(state, storage_reader=Reader(folder), no_dist=True)
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise SnapshotError(f"{folder} is incomplete or damaged: {cause!r}") from None
    return chosen


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or _METADATA_CLASSES.fullmatch(f"{module}.{name}")):
            raise SnapshotError(f"it refers to {module}.{name}, which would run code")
        return super().find_class(module, name)


def _read_metadata(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except SnapshotError as error:
        raise SnapshotError(f"{path} is unsafe to load: {error}.") from None
    except Exception as error:
        raise SnapshotError(f"{path} is truncated or damaged: {error!r}") from None
    if not hasattr(metadata, "state_dict_metadata"):
        raise SnapshotError(f"{path} does not describe a checkpoint.")
    return metadata
