"""Finds the files that together hold one model, as Transformers and diffusers name them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from offramp.errors import SnapshotError

_USUAL = (
    "model.safetensors",
    "pytorch_model.bin",
    "weights.safetensors",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
)
_VARIANT = re.compile(r"(model|(diffusion_)?pytorch_model)\.\w+\.(safetensors|bin)")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_INDEX = "*.index*.json"
# Not `epoch-3-of-10.pt`, which counts whole models.
_NUMBERED = re.compile(
    r"(?!.*(?:epoch|step|iter|fold|run|seed)s?[-_=]?\d+[-_]of)"
    r"(?P<head>.*?)\d+(?P<tail>[-_]of[-_](?P<count>\d+)\b.*)"
)
_RANKED = re.compile(r"(?P<head>consolidated\.|.*mp_rank_)(?P<number>\d+)(?P<tail>\D.*)")


@dataclass(frozen=True)
class WeightPaths:
    """The files of one model."""

    paths: list[Path]
    index: Path | None = None
    weight_map: dict[str, str] = field(default_factory=dict)
    """The index's list: each key, to the name of its file."""

    @property
    def name(self) -> str:
        return (self.index or self.paths[0]).name


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def in_folder(folder: Path) -> list[WeightPaths]:
    """Each set of files that has the name of a model's weights. One save may leave another's."""
    found = [WeightPaths([folder / name]) for name in _USUAL if (folder / name).is_file()]
    indexes = [index for name in _USUAL if (index := folder / f"{name}.index.json").is_file()]
    if not (found or indexes) and (other := _only(folder, folder.glob(_INDEX))):
        indexes = [other]
    # Transformers removes the shards of an earlier save, and leaves their index.
    found += (of_index(index) for index in indexes if not found or _has_shards(index))
    if any(each.index for each in found):
        return found
    files = sorted(path for path in folder.iterdir() if path.is_file())
    numbered = (_NUMBERED.fullmatch(path.name) for path in files if path.suffix in _SUFFIXES)
    sets = {match.group("head", "tail"): folder / match.string for match in numbered if match}
    if len(sets) > 1:
        names = ", ".join(f"{head}*{tail}" for head, tail in sets)
        raise SnapshotError(f"{folder} has several sets of shards: {names}. Give each a folder.")
    found += (WeightPaths(_whole_set(shard)) for shard in sets.values())
    if not found and (variant := _only(folder, (p for p in files if _VARIANT.fullmatch(p.name)))):
        return [WeightPaths([variant])]
    return found


def _has_shards(index: Path) -> bool:
    return any(
        (index.parent / name).is_file() for name in read_json(index, _Index).weight_map.values()
    )


def of_index(index: Path) -> WeightPaths:
    weight_map = read_json(index, _Index).weight_map
    paths = []
    for name in sorted(set(weight_map.values())):
        if Path(name).name != name or not (index.parent / name).is_file():
            raise SnapshotError(f"{index} lists {name}, which is not in that folder.")
        paths.append(index.parent / name)
    if not paths:
        raise SnapshotError(f"{index} lists no weights.")
    for path in _whole_set(paths[0]):
        if path not in paths:
            raise SnapshotError(f"{index} leaves out {path.name}, which is one of its shards.")
    return WeightPaths(paths, index, weight_map)


def check_not_a_shard(path: Path) -> None:
    """Refuse a file that its name, or an index beside it, shows to be a part of a model."""
    for index in sorted(path.parent.glob(_INDEX)):
        try:
            names = set(read_json(index, _Index).weight_map.values())
        except SnapshotError:
            continue
        if path.name in names and len(names) > 1:
            raise SnapshotError(f"{path} is only one of {len(names)} shards. Push {index}.")
    if (match := _NUMBERED.fullmatch(path.name)) and int(match["count"]) > 1:
        raise SnapshotError(
            f"By its name, {path} is only one of {int(match['count'])} shards. Push the folder "
            "that has them all. If it is a whole model, give it another name."
        )
    if match := _RANKED.fullmatch(path.name):
        others = {_RANKED.fullmatch(other.name) for other in path.parent.iterdir()}
        ranks = {m["number"] for m in others if m and _same_set(m, match)}
        if len(ranks) > 1 or int(match["number"]):
            raise SnapshotError(
                f"{path} is one rank's share of a model-parallel checkpoint. Merge the ranks' "
                "files with the tool that wrote them, and push the result."
            )


def read_json(path: Path, shape: Any) -> Any:
    try:  # Through `json`, which takes a byte-order mark, and the Infinity that configs may have.
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except (ValueError, RecursionError) as error:
        raise SnapshotError(f"{path} is malformed: {error}") from None


def _whole_set(shard: Path) -> list[Path]:
    """This file, and those that are numbered with it."""
    match, folder = _NUMBERED.fullmatch(shard.name), shard.parent
    if match is None:
        return [shard]
    others = (_NUMBERED.fullmatch(path.name) for path in sorted(folder.iterdir()))
    found = [folder / m.string for m in others if m and _same_set(m, match)]
    if len(found) != int(match["count"]):
        raise SnapshotError(
            f"{folder} is incomplete: it has {len(found)} of {int(match['count'])} shards "
            f"({', '.join(path.name for path in found)})."
        )
    return found


def _same_set(first: re.Match[str], second: re.Match[str]) -> bool:
    return first.group("head", "tail") == second.group("head", "tail")


def _only(folder: Path, paths: Iterable[Path]) -> Path | None:
    found = sorted(paths)
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise SnapshotError(f"{folder} has several models. Push one of these: {names}.")
    return found[0] if found else None
