"""The names of a bundle's files. Each is safe as a path, as a key of S3 and in a URL."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

RULE = "at most 4 parts of letters, digits and `._-=+`, none of which begins with a dot"

_PART = r"\w[\w.=+-]{0,127}"
_NAME = re.compile(rf"{_PART}(/{_PART}){{0,3}}", re.ASCII)
_OWN = re.compile(
    r"manifest\.json|weights\.safetensors|model\.((fp16\.|int[48]\.)?onnx(\.data)?|pt2?|(q[48]\.)?gguf)"
)


def is_name(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def is_offramps(name: str) -> bool:
    """Whether a reader would take a file of this name for one that Offramp has checked."""
    return _OWN.fullmatch(name.partition("/")[0]) is not None


def clash(names: Iterable[str]) -> str | None:
    """A name that is there twice, or as both a file and a folder. Some disks ignore case."""
    files: set[str] = set()
    folders: set[str] = set()
    for name in names:
        path = PurePosixPath(name.lower())
        above = set(map(str, path.parents))
        if str(path) in files or str(path) in folders or above & files:
            return name
        files.add(str(path))
        folders |= above
    return None
