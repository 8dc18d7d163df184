"""Loads what `torch.save` wrote, through torch's restricted unpickler."""

from __future__ import annotations

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from offramp.errors import SnapshotError

# Settings and bookkeeping that checkpoints commonly hold beside the weights.
_HARMLESS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|typing\.\w+|datetime\.\w+|pathlib\.(_local\.)?\w+"
    r"|collections\.(defaultdict|deque)|builtins\.(dict|list|tuple|int|float|str|bool|frozenset)"
    r"|numpy\.(dtype|ndarray|_?core\.multiarray\.(scalar|_reconstruct))|omegaconf\.[\w.]+"
    r"|(pytorch_)?lightning[\w.]+\.AttributeDict|torch\.(optim|nn\.modules)\.[\w.]+"
)
_UNSUPPORTED = re.compile(r"GLOBAL ([\w.]+)")


def load(path: Path, *, ignore_objects: bool) -> Any:
    """Objects other than tensors and plain data are never built: a blank takes their place."""
    is_zip = _check_archive(path)
    ignored: list[str] = []
    while True:
        try:
            blanks: list[Any] = [(_blank(name), name) for name in ignored]
            with torch.serialization.safe_globals(blanks), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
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


def _blank(name: str) -> type:
    class Blank:
        def __new__(cls, *args: Any) -> Any:
            # The unpickler fills only real dicts.
            return OrderedDict() if name.lower().endswith("dict") else super().__new__(cls)

        def __setstate__(self, state: Any) -> None:
            pass

    Blank.__name__ = name
    return Blank
