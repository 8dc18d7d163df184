"""A user's folder that holds one export, beside whatever else is theirs."""

from __future__ import annotations

from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from offramp.transport import paths

_MANIFEST = "manifest.json"


class _Listing(msgspec.Struct):
    format: Literal[1]
    job_id: str
    files: dict[str, object]


def remove_earlier(folder: Path, job_id: str, *, but: Container[str]) -> None:
    """Remove the files of any other job that the folder's manifest describes, and no others."""
    try:
        earlier = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Listing)
    except (OSError, ValueError, msgspec.DecodeError):
        return
    if earlier.job_id == job_id:
        return
    for name in (*filter(paths.is_name, earlier.files), _MANIFEST):
        path = folder / name
        is_inside = path.parent.resolve().is_relative_to(folder.resolve())
        if name in but or not is_inside or path.is_dir():
            continue
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        with suppress(OSError):  # Unless they have other files.
            for above in Path(name).parents[:-1]:
                (folder / above).rmdir()
