"""Describes the trainer's surroundings, as far as the code that travels may look at them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import PurePath

from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.format.surroundings import OFF, Surroundings, hashed, set_order

_LOOKS_AT_FILES = frozenset(
    """
    exists lexists isfile is_file isdir is_dir stat access getsize listdir scandir iterdir glob
    open read_text read_bytes load loadtxt genfromtxt fromfile read_csv load_file
    """.split()  # noqa: SIM905
)
_MOST_FOLDERS = 64
_MOST_ENTRIES = 2000


def describe(reach: Reach, source_files: Iterable[str]) -> Surroundings:
    defaults = {pair for code in reach.code for pair in code.defaults}
    variables = {name: value for name, value in os.environ.items() if (name, value) not in defaults}
    off = (name for name in variables.keys() & reach.texts if variables[name].lower() in OFF)
    looks = any(_LOOKS_AT_FILES & (code.globals | code.attributes) for code in reach.code)
    return Surroundings(
        frozenset(map(hashed, variables)),
        frozenset(map(hashed, off)),
        _folders(reach.texts, source_files) if looks else {},
        set_order(),
    )


def _folders(texts: set[str], source_files: Iterable[str]) -> dict[int, frozenset[int]]:
    """The usual places, those that the model's strings name, and any subfolders that they name."""
    paths = [
        os.path.normpath(text) for text in sorted(texts) if os.sep in text and "\0" not in text
    ]
    words = {part for text in texts for part in PurePath(text).parts}
    pending = [os.curdir, "~", *map(os.path.dirname, (*source_files, *paths)), *paths]
    listed: dict[str, list[str] | None] = {}
    for folder in pending:
        if folder and folder not in listed and len(listed) < _MOST_FOLDERS:
            names = listed[folder] = _list(folder)
            pending += [os.path.normpath(f"{folder}/{name}") for name in words & set(names or ())]
    known = {folder: names for folder, names in listed.items() if names is not None}
    return {hashed(folder): frozenset(map(hashed, names)) for folder, names in known.items()}


def _list(folder: str) -> list[str] | None:
    """None if the contents cannot be known, or are too many to send."""
    try:
        with os.scandir(os.path.expanduser(folder)) as entries:  # noqa: PTH111
            names = [entry.name for entry in itertools.islice(entries, _MOST_ENTRIES + 1)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError:
        return None
    return names if len(names) <= _MOST_ENTRIES else None
