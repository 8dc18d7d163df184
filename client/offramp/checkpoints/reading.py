"""Reads checkpoint files as people have them. No file gets to run code."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from offramp.checkpoints import distributed, locate, pickled
from offramp.errors import SnapshotError
from offramp.snapshot.format.description import Transformers
from offramp.snapshot.format.tensors import load_state_dict
from offramp.snapshot.weights.replacement import inside, without_wrappers

_WHOLE = ("model.safetensors", "pytorch_model.bin", "weights.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    state_dict: dict[str, Any]
    step: int | None = None
    architecture: Transformers | None = None


def read(path: Path, *, key: str | None = None, ignore_objects: bool = False) -> Checkpoint:
    """`key` says where the weights are, in a file that has several sets."""
    if not path.is_dir():
        contents = read_file(path, ignore_objects=ignore_objects)
    elif (path / distributed.METADATA).is_file():
        return Checkpoint(distributed.read(path, key))
    else:
        return Checkpoint(_read_folder(path, ignore_objects), None, _architecture(path))
    return Checkpoint(locate.weights(contents, path, key), locate.step(contents))


def canonical(state: dict[str, Any], *, keep_prefix: bool) -> dict[str, Any]:
    """The same keys in the same order, whichever wrappers and file the weights came through."""
    state = without_wrappers(state)
    while not keep_prefix and (inner := inside(state, "model.")):
        state = without_wrappers(inner)
    return dict(sorted(state.items()))


def read_file(path: Path, *, ignore_objects: bool = False) -> Any:
    """Goes by the contents, since extensions mean little: a `.bin` can be either kind."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise SnapshotError(f"{path} is empty: whatever was saving it wrote nothing.")
    if head.startswith(b"version https://git-lfs"):
        raise SnapshotError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    if head.startswith(b"Offramp checkpoint"):
        raise SnapshotError(f"{path} only marks a checkpoint that Offramp's CheckpointIO holds.")
    if head.startswith(b"PK\x03\x04"):
        return pickled.load(path, ignore_objects=ignore_objects)
    if head[8:9] == b"{" or path.suffix == ".safetensors":
        return load_state_dict(path)
    if head.startswith(b"\x80"):
        return pickled.load(path, ignore_objects=ignore_objects)
    raise SnapshotError(f"{path} is neither a safetensors file nor one that torch.save wrote.")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def _read_folder(folder: Path, ignore_objects: bool) -> dict[str, Any]:
    def weights_in(name: str) -> dict[str, Any]:
        file = folder / name
        return locate.weights(read_file(file, ignore_objects=ignore_objects), file, None)

    for name in _WHOLE:
        if (folder / name).is_file():
            return weights_in(name)
        if (index := folder / f"{name}.index.json").is_file():
            weight_map = _json(index, _Index).weight_map
            state: dict[str, Any] = {}
            for shard in sorted(set(weight_map.values())):
                if Path(shard).name != shard or not (folder / shard).is_file():
                    raise SnapshotError(f"{index} lists {shard}, which is not in that folder.")
                state |= weights_in(shard)
            for key in weight_map.keys() - state.keys():
                raise SnapshotError(f"{index} lists {key}, which {weight_map[key]} does not have.")
            return state
    if (folder / "adapter_config.json").is_file():
        raise SnapshotError(
            f"{folder} has a PEFT adapter, but not its base model. Merge them first."
        )
    if any(folder.glob("*.distcp")):
        raise SnapshotError(f"{folder} has shards but no {distributed.METADATA}: the save was cut.")
    raise SnapshotError(
        f"{folder} is neither a Transformers folder nor a torch.distributed.checkpoint one: it has "
        f"none of {', '.join((*_WHOLE, distributed.METADATA))}."
    )


def _architecture(folder: Path) -> Transformers | None:
    if not (folder / "config.json").is_file():
        return None
    config = _json(folder / "config.json", dict[str, Any])
    classes = config.get("architectures")
    return Transformers(str(classes[0]), config) if isinstance(classes, list) and classes else None


def _json(path: Path, shape: Any) -> Any:
    try:  # Through `json`, which takes a byte-order mark, and the Infinity that configs may have.
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except ValueError as error:
        raise SnapshotError(f"{path} is malformed: {error}") from None
