"""The client's defaults: an argument, else a variable, else a constant."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

import platformdirs

from offramp.errors import UsageError

DEFAULT_ADDRESS = "127.0.0.1:50051"

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def token_file() -> Path:
    """Where a server that was given no token keeps the one that it made."""
    return platformdirs.user_config_path("offramp") / "token"


def spool_dir(given: str | os.PathLike[str] | None = None) -> Path:
    folder = given or variable("OFFRAMP_SPOOL_DIR")
    default = platformdirs.user_state_path("offramp") / "spool"
    return Path(folder or default).expanduser().absolute()


def spool_bytes(given: int | str | None = None) -> int:
    return _size("spool_bytes", given, default=32 * 2**30)


def buffer_bytes(given: int | str | None = None) -> int:
    return _size("buffer_bytes", given, default=2 * 2**30)


def linger_seconds() -> float:
    text = variable("OFFRAMP_LINGER_SECONDS") or "600"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise UsageError(f"OFFRAMP_LINGER_SECONDS must be a number of seconds, not {text!r}.")
    return seconds


def _size(argument: str, given: int | str | None, default: int) -> int:
    name = argument if given is not None else f"OFFRAMP_{argument.upper()}"
    text = str(given) if given is not None else variable(name)
    if text is None:
        return default
    match = _SIZE.fullmatch(text)
    if match is None:
        raise UsageError(f"{name} must be a size such as 500000000, 500MB or 8GiB, not {text!r}.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
