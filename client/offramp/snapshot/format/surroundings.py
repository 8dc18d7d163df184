"""What `forward` could have found around it in the trainer: variables, files, the order of sets.

None of those travels. The worker only needs to know where its own surroundings differ, so names
are hashed, and values and contents are left out.
"""

from __future__ import annotations

import os
import zlib

from msgspec import Struct

OFF = ("", "0", "false", "no", "off")
"""The values with which a variable is usually switched off, in any case."""


class Surroundings(Struct, frozen=True):
    variables: frozenset[int] = frozenset()
    """Those that were set, unless to the default that the model's code gives them."""
    variables_off: frozenset[int] = frozenset()
    """Of those that the model's code names, the ones whose value is among `OFF`."""
    folders: dict[int, frozenset[int]] = {}
    """The contents of the folders that the model's code may look into."""
    set_order: int = 0


def hashed(name: str) -> int:
    return zlib.crc32(os.fsencode(name))


def set_order() -> int:
    """Equal in two processes whose sets of strings have the same order."""
    return hash("offramp")
