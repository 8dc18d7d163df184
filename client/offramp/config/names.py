"""The rules for names and counts, applied early so that a mistake shows where it was made."""

from __future__ import annotations

import re

from offramp.errors import UsageError

MAX_METRICS = 4096
MAX_LABEL = 256

_RUN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=+-]{0,127}")


def is_name(text: str) -> bool:
    return isinstance(text, str) and _RUN.fullmatch(text) is not None


def check_run(run: str) -> str:
    if not is_name(run):
        raise UsageError(
            f"{run!r} cannot be a run's name, which becomes a folder. Use at most 128 letters, "
            "digits and `._-=+`, starting with a letter or a digit."
        )
    return run


def check_label(what: str, text: str) -> str:
    if not isinstance(text, str) or not text.isprintable() or len(text) > MAX_LABEL:
        raise UsageError(
            f"{what} must be printable text of at most {MAX_LABEL} characters: {text!r}"
        )
    return text


def check_count(name: str, value: int | None, *, least: int) -> int | None:
    if value is not None and (type(value) is not int or not least <= value < 2**31):
        raise UsageError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")
    return value
