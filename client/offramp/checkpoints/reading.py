"""Reads checkpoint files as people have them. No file gets to run code."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from offramp.checkpoints import distributed, flux, jld2, kinds, locate, pickled, shards
from offramp.errors import SnapshotError
from offramp.snapshot.format.description import Transformers
from offramp.snapshot.format.tensors import load_state_dict
from offramp.snapshot.weights.replacement import inside, without_wrappers


@dataclass(frozen=True)
class Checkpoint:
    state_dict: dict[str, Any]
    step: int | None = None
    architecture: Transformers | None = None
    of_flux: flux.State | None = None


def read(path: Path, *, key: str | None = None, ignore_objects: bool = False) -> Checkpoint:
    """`key` says where the weights are, in a file that has several sets."""
    if (path / distributed.METADATA).is_file():
        if others := shards.in_folder(path):
            _refuse_two(path, "a torch.distributed.checkpoint", others[0].name)
        return Checkpoint(distributed.read(path, key))
    if path.is_dir():
        return Checkpoint(_of_folder(path, key, ignore_objects), None, _architecture(path))
    if path.suffix.lower() == ".json":
        state = _joined(shards.of_index(path), key, ignore_objects)
        return Checkpoint(state, None, _architecture(path.parent))
    if jld2.is_jld2(path):
        saved = flux.read(path, key)
        return Checkpoint(saved.state_dict, saved.step, of_flux=saved)
    shards.check_not_a_shard(path)
    contents = read_file(path, ignore_objects=ignore_objects)
    return Checkpoint(locate.weights(contents, path, key), locate.step(contents))


def without_losses(state: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A training module's `model`, and the keys of the losses and metrics beside it."""
    state = without_wrappers(state)
    model = {key: value for key, value in state.items() if key.startswith("model.")}
    others = [key for key in state if key not in model]
    if model and all(locate.LOSS.fullmatch(key.partition(".")[0]) for key in others):
        return model, others
    return state, []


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
    if head[4:9] == b"\0\0\0\0{":  # The end of its header's length, and the header's start.
        return load_state_dict(path)
    if kind := kinds.foreign(path):
        raise kinds.refusal(path, kind)
    if head.startswith((b"PK\x03\x04", b"\x80")):
        return pickled.load(path, ignore_objects=ignore_objects)
    if path.suffix == ".safetensors":
        return load_state_dict(path)
    raise kinds.refusal(path, "a file of an unknown kind")


def _of_folder(folder: Path, key: str | None, ignore_objects: bool) -> dict[str, Any]:
    first, *others = shards.in_folder(folder) or _explain_folder(folder)
    if adapter := _adapter_in(folder):
        raise SnapshotError(
            f"{folder} has both a model ({first.name}) and a PEFT adapter "
            f"({adapter.relative_to(folder)}), and the model may be only its base. To push both, "
            "push the adapter with --base. To push the model as it is, move the adapter away."
        )
    state = _joined(first, key, ignore_objects)
    for other in others:  # The hub's folders often have the same weights in two formats.
        if not _agree(state, _joined(other, key, ignore_objects)):
            _refuse_two(folder, first.name, other.name)
    return state


def _adapter_in(folder: Path) -> Path | None:
    """A named adapter has a folder of its own, but so has each earlier save of a `Trainer`."""
    found = (*folder.glob("adapter_model.*"), *sorted(folder.glob("*/adapter_model.*")))
    earlier = set(folder.glob("checkpoint-*"))
    return next((path for path in found if path.parent not in earlier), None)


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """One may lack some keys, as a safetensors file lacks tied ones."""
    fewer, more = sorted((first, second), key=len)
    return all(key in more and _is_same(value, more[key]) for key, value in fewer.items())


def _is_same(first: Any, second: Any) -> bool:
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return type(first) is type(second)
    return first.dtype == second.dtype and torch.equal(first, second)


def _refuse_two(folder: Path, first: str, second: str) -> NoReturn:
    raise SnapshotError(
        f"{folder} has two sets of weights: {first} and {second}. One may be left "
        "from an earlier save. Move that one away."
    )


def _joined(files: shards.WeightPaths, key: str | None, ignore_objects: bool) -> dict[str, Any]:
    parts = {
        path.name: locate.weights(read_file(path, ignore_objects=ignore_objects), path, key)
        for path in files.paths
    }
    state: dict[str, Any] = {}
    for name, part in parts.items():
        for twice in state.keys() & part.keys() - files.weight_map.keys():
            raise SnapshotError(
                f"{name} and another shard both have {twice}. Merge the shards with the tool that "
                "wrote them, and push the result."
            )
        state |= part
    for listed, name in files.weight_map.items():
        if listed not in parts[name]:
            raise SnapshotError(f"{files.index} lists {listed}, which {name} does not have.")
        state[listed] = parts[name][listed]
    return state


def _explain_folder(folder: Path) -> NoReturn:
    if (folder / "model_index.json").is_file():
        names = ", ".join(sorted(path.parent.name for path in folder.glob("*/config.json")))
        raise SnapshotError(
            f"{folder} is a diffusers pipeline. Push it without --architecture and --key, or push "
            f"one of its models: {names}."
        )
    if (folder / "adapter_config.json").is_file():
        raise SnapshotError(
            f"{folder} has a PEFT adapter, and no model. Push it without --architecture and --key."
        )
    if any(folder.glob("*.distcp")):
        raise SnapshotError(f"{folder} has shards but no {distributed.METADATA}: the save was cut.")
    raise SnapshotError(
        f"{folder} is neither a Transformers folder nor a torch.distributed.checkpoint one: it has "
        f"no model.safetensors, pytorch_model.bin, index of shards or {distributed.METADATA}."
    )


def _architecture(folder: Path) -> Transformers | None:
    if not (folder / "config.json").is_file():
        return None
    config = shards.read_json(folder / "config.json", dict[str, Any])
    classes = config.get("architectures")
    return Transformers(str(classes[0]), config) if isinstance(classes, list) and classes else None
