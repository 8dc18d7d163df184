"""Loads what `torch.save` wrote, through torch's restricted unpickler."""

from __future__ import annotations

import io
import pickle
import re
import shutil
import tempfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch

from offramp.checkpoints import kinds
from offramp.checkpoints.protocols import in_protocol_2
from offramp.errors import SnapshotError

# Settings and bookkeeping that checkpoints commonly hold beside the weights.
_HARMLESS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|typing\.\w+|datetime\.\w+|pathlib\.(_local\.)?\w+"
    r"|collections\.(defaultdict|deque)|builtins\.(dict|list|tuple|int|float|str|bool|frozenset)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct)|_?core\.numeric\._frombuffer)"
    r"|omegaconf\.[\w.]+"
    r"|(pytorch_)?lightning[\w.]+\.AttributeDict|torch\.(optim|nn\.modules)\.[\w.]+"
)
_LATER_PROTOCOLS = (b"\x80\3", b"\x80\4", b"\x80\5")
_UNSUPPORTED = re.compile(r"GLOBAL ([\w.]+)")


def load(path: Path, *, ignore_objects: bool) -> Any:
    """Objects other than tensors and plain data are never built: a blank takes their place."""
    is_zip = _check_archive(path)
    with tempfile.TemporaryFile() as copy, path.open("rb") as original:
        try:
            was_copied = (_copy_archive if is_zip else _copy_stream)(path, copy)
        except (ValueError, OverflowError, zipfile.BadZipFile, StopIteration) as error:
            raise SnapshotError(f"{path} is truncated or damaged: {error!r}") from None

        def attempt() -> Any:
            (file := copy if was_copied else original).seek(0)
            # Mapping takes a path, by whose suffix torch would choose another reader.
            mmap = is_zip and not was_copied and path.suffix != ".safetensors"
            source = path if mmap else file
            return torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)

        return _with_blanks(attempt, path, ignore_objects)


def _with_blanks(attempt: Callable[[], Any], path: Path, ignore_objects: bool) -> Any:
    ignored: list[str] = []
    while True:
        try:
            allowed: list[Any] = [(_blank(name), name) for name in ignored]
            allowed.append((_storage, "torch.storage._load_from_bytes"))
            with (
                torch.serialization.safe_globals(allowed),
                warnings.catch_warnings(action="ignore"),
            ):
                return attempt()
        except pickle.UnpicklingError as error:
            found = _UNSUPPORTED.search(str(error))
            if found is None or found[1] in ignored or "blocked" in str(error):
                name = f": it refers to {found[1]}" if found else ""
                raise SnapshotError(
                    f"{path} cannot be loaded without running code{name}. If you trust it, load it "
                    "yourself, and save its state dict alone."
                ) from None
            name = found[1] if "." in found[1] else f"builtins.{found[1]}"
            if name in ignored or not (ignore_objects or _HARMLESS.fullmatch(name)):
                raise SnapshotError(
                    f"{path} is unsafe to load: it refers to {name}, which would run code. If that "
                    "is only an object saved beside the weights, pass --ignore-objects. If it is "
                    "the model itself, save `model.state_dict()` instead."
                ) from None
            ignored.append(name)
        except Exception as error:
            if "Invalid magic number" in str(error):
                raise kinds.refusal(path, "a pickle of another program's") from None
            raise SnapshotError(f"{path} is truncated or damaged: {error!r}") from None


def _check_archive(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        raise SnapshotError(f"{path} is truncated: the save or the copy did not finish.") from None
    if "constants.pkl" in members:
        raise SnapshotError(
            f"{path} is a TorchScript program, which is code, and not a checkpoint."
        )
    return True


def _copy_archive(path: Path, copy: IO[bytes]) -> bool:
    """Write the file again in protocol 2, unless it is in that protocol already."""
    with zipfile.ZipFile(path) as archive:
        main = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
        try:
            with archive.open(main) as member:
                if member.read(2) not in _LATER_PROTOCOLS:
                    return False
        except zipfile.BadZipFile:  # torch can be told to write no checksums, and checks none.
            return False
        with zipfile.ZipFile(copy, "w") as rewritten:
            for name in archive.namelist():
                with archive.open(name) as old, rewritten.open(name, "w", force_zip64=True) as new:
                    if name == main:
                        new.write(in_protocol_2(old))
                    else:
                        shutil.copyfileobj(old, new)
    return True


def _copy_stream(path: Path, copy: IO[bytes]) -> bool:
    """The same for torch's older format: five pickles, and then the storages' bytes."""
    with path.open("rb") as file:
        if file.read(2) not in _LATER_PROTOCOLS:
            return False
        file.seek(0)
        first = in_protocol_2(file)
        if file.peek(1):
            copy.writelines([first, *(in_protocol_2(file) for _ in range(4))])
            shutil.copyfileobj(file, copy)
        else:  # From `pickle.dump`, whose tensors hold their own storages.
            header = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}]
            copy.writelines(
                [*(pickle.dumps(each, 2) for each in header), first, pickle.dumps([], 2)]
            )
    return True


def _storage(data: bytes) -> Any:
    """In place of torch's own function, which loads these bytes with no restriction."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _blank(name: str) -> type:
    class Blank:
        def __new__(cls, *args: Any) -> Any:
            # The unpickler fills only real dicts and lists.
            if name == "collections.deque":
                return []
            return OrderedDict() if name.lower().endswith("dict") else super().__new__(cls)

        def __setstate__(self, state: Any) -> None:
            pass

    Blank.__name__ = name
    return Blank
