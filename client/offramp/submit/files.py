"""The files that `files=` publishes beside a model. Each is read again if it may have changed."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import structs
from torch import nn

from offramp.errors import UsageError
from offramp.snapshot import tokens
from offramp.snapshot.format.description import MAX_FILES, MAX_FILES_BYTES
from offramp.snapshot.hub import for_other_readers
from offramp.snapshot.options import CHECKPOINTS
from offramp.snapshot.origin import package_of
from offramp.snapshot.take import Request
from offramp.snapshot.tokens import Tokens
from offramp.snapshot.weights.inventory import Inventory
from offramp.transport import paths

Contents = dict[str, bytes]
"""By name within the bundle. A source that is one file has it under the empty name."""

_CONTAINERS = (list, tuple, dict)
_SETTINGS = (str, int, float, bool, type(None))


@dataclass(frozen=True)
class _Reading:
    source: Any
    """Keeps an object alive, whose id Python would give to another."""
    contents: Contents
    has_changed: Callable[[], bool]

    @cached_property
    def tokens(self) -> Tokens | None:
        tokenizer = getattr(self.source, "tokenizer", self.source)  # A processor holds one.
        return tokens.of(tokenizer) if tokens.is_tokenizer(tokenizer) else None


class Files:
    def __init__(self) -> None:
        self._readings: dict[Hashable, _Reading] = {}

    def added(self, request: Request, options: Mapping[str, Any]) -> Request:
        files = self.collect(options.get("files"), options)
        if CHECKPOINTS.isdisjoint(request.options.formats or ()):
            return replace(request, files=files)
        at_the_top = (r for r in self._readings.values() if r.contents.items() <= files.items())
        found = next(filter(None, (each.tokens for each in at_the_top)), None)
        return replace(request, files=files, options=structs.replace(request.options, tokens=found))

    def collect(self, given: Any, options: Mapping[str, Any]) -> Contents:
        """`options` are the others of the same `submit`."""
        found: list[tuple[str, bytes]] = []
        earlier, self._readings = self._readings, {}
        for place, source in _entries(given):
            if isinstance(source, bytes | bytearray | memoryview):
                contents = {"": bytes(source)}
            else:
                key = Path(source) if _is_path(source) else id(source)
                if isinstance(source, nn.Module):
                    _check_module(source, options)
                reading = earlier.get(key)
                if reading is None or reading.has_changed():
                    reading = _read_path(source) if _is_path(source) else _save(source)
                contents = self._readings.setdefault(key, reading).contents
            if "" in contents and not place:
                if not _is_path(source):
                    raise UsageError('In `files`, bytes need a name: {"labels.txt": b"..."}.')
                place = Path(source).name
            found += [("/".join(filter(None, (place, n))), data) for n, data in contents.items()]
        _check(found)
        return dict(sorted(found))


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _entries(given: Any) -> list[tuple[str, Any]]:
    if given is None:
        return []
    if hasattr(given, "save_pretrained") or _is_path(given) or isinstance(given, bytes):
        return [("", given)]
    if isinstance(given, Mapping):
        if not all(map(_is_path, given)):
            raise UsageError("The keys of `files` must be names.")
        return [(os.fspath(place).removesuffix("/"), source) for place, source in given.items()]
    if not isinstance(given, Iterable):
        return [("", given)]
    return [
        e for item in given for e in (_entries(item) if type(item) in _CONTAINERS else [("", item)])
    ]


def _read_path(source: Any) -> _Reading:
    root = Path(source).expanduser().absolute()
    try:
        files, folders = _listing(root) if root.is_dir() else ([root], [])
        marks = _marks([*files, *folders])
        contents = _read(root, files)
    except OSError as error:
        raise UsageError(f"`files` names {source}, which cannot be read: {error}.") from None

    def has_changed() -> bool:
        """What is gone, as a temporary folder may be, stays as it was read."""
        return root.exists() and _marks([*files, *folders]) != marks

    return _Reading(source, contents, has_changed)


def _listing(root: Path) -> tuple[list[Path], list[Path]]:
    """Without hidden files and folders, such as `.git`."""
    files: list[Path] = []
    folders = [root]
    for folder in folders:
        for path in sorted(folder.iterdir()):
            if not path.name.startswith("."):
                (folders if path.is_dir() else files).append(path)
        if len(files) + len(folders) > 2 * MAX_FILES:
            raise UsageError(f"`files` may have {MAX_FILES} files, and {root} has more.")
    return files, folders


def _marks(listed: Iterable[Path]) -> list[tuple[int, int] | None]:
    found = (path.stat() if path.exists() else None for path in listed)
    return [each and (each.st_mtime_ns, each.st_size) for each in found]


def _read(root: Path, files: list[Path]) -> Contents:
    _check_size(sum(path.stat().st_size for path in files))
    if odd := [path for path in files if not path.is_file()]:
        raise UsageError(f"`files` has {odd[0]}, which is not a plain file.")
    return {"" if p == root else p.relative_to(root).as_posix(): p.read_bytes() for p in files}


def _save(source: Any) -> _Reading:
    if not hasattr(source, "save_pretrained"):
        raise UsageError(
            "`files` takes paths, bytes, and objects with `save_pretrained`, not a "
            f"{type(source).__name__}."
        )
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        contents = for_other_readers(_read(Path(folder), _listing(Path(folder))[0]))
    settings = _settings(source)
    return _Reading(source, contents, lambda: None in settings or _settings(source) != settings)


def _check_module(module: nn.Module, options: Mapping[str, Any]) -> None:
    kind = type(module).__name__
    if Inventory.of(module).has_shards:
        raise UsageError(f"`files` has a sharded {kind}, which one rank cannot save. Leave it out.")
    if options.get("state_dict") is not None:
        raise UsageError(
            f"`files` has a {kind}, which would save its own weights and not those of "
            "`state_dict`. Leave it out: every export has weights.safetensors."
        )


def _settings(source: Any, *, is_opaque: bool = False) -> list[Any]:
    """What shows cheaply that an object has changed. It holds None if a change might not show.

    A tokenizer keeps its vocabulary out of sight, but that changes only with its size.
    """
    if isinstance(source, nn.Module):
        return [None]
    is_opaque |= any(package_of(cls) == "transformers" for cls in type(source).__mro__)
    is_opaque &= not hasattr(source, "model_type")  # A config is all in sight, however nested.
    found: list[Any] = [len(source) if isinstance(source, Sized) else 0]
    for name, value in getattr(source, "__dict__", {}).items():
        if hasattr(value, "save_pretrained") and value is not source:
            found += _settings(value, is_opaque=is_opaque)
        elif _is_plain(value) or (is_opaque and type(value) in _CONTAINERS and len(value) < 100):
            found += [] if name.startswith("deprecation") else [(name, repr(value))]
        elif not is_opaque:
            found.append(None)
    return found if hasattr(source, "__dict__") else [None]


def _is_plain(value: Any) -> bool:
    if type(value) not in _CONTAINERS:
        return type(value) in _SETTINGS
    items = (*value, *value.values()) if type(value) is dict else value
    return len(value) < 100 and all(map(_is_plain, items))


def _check(found: list[tuple[str, bytes]]) -> None:
    if len(found) > MAX_FILES:
        raise UsageError(f"`files` may have {MAX_FILES} files, and has {len(found)}.")
    _check_size(sum(len(data) for _, data in found))
    for name, _ in found:
        if not paths.is_name(name):
            raise UsageError(f"`files` has {name!r}, and a name must be {paths.RULE}.")
        if paths.is_offramps(name):
            raise UsageError(f"`files` has {name!r}, which is a name of Offramp's own.")
    if twice := paths.clash(name for name, _ in found):
        raise UsageError(f"`files` has {twice!r} twice, or as both a file and a folder.")


def _check_size(size: int) -> None:
    if size > MAX_FILES_BYTES:
        raise UsageError(f"`files` may take {MAX_FILES_BYTES:,} bytes, and takes {size:,}.")
