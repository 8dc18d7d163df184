"""Keeps the values of variables that hold credentials out of a snapshot.

Pickle never shows a string to a reducer, so they are blanked in its output. A blank has the length
of what it hides, which leaves a pickle, the code in it, and JSON well-formed.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping

_NAME = re.compile(
    r"(token|((?<![a-z])|api|access|secret|private)key|secret|passw(or)?d|passphrase|credentials?)"
    r"($|[_\d])|_(pass|pwd)$",
    re.IGNORECASE,
)
_SETTING = re.compile(r"\d{1,5}|.{0,3}|true|false|none|null|<.*>|\[.*\]", re.IGNORECASE)
"""What a variable such as `PAD_TOKEN` or `USE_KEY` holds."""
_LOOKUP = re.compile(
    r"(?i:(?!\w*(api|secret|access|private|token|pass))\w*key)=[a-z]{1,15}([_./]([a-z]{1,15}|\d\d?))*"
)
"""As in `LABEL_KEY=input_ids`, which is a key into something and not to something."""
_UNMISTAKABLE = 16
"""From this length on it is also blanked within other text, such as a URL or a header."""


def of_environment() -> dict[str, str]:
    """By variable. The longest comes first, since it may hold another."""
    named = ((name, os.environ[name]) for name in os.environ if _NAME.search(name))
    return {
        name: value
        for name, value in sorted(named, key=lambda each: -len(each[1]))
        if not (_SETTING.fullmatch(value.strip()) or _LOOKUP.fullmatch(f"{name}={value.strip()}"))
    }


def withhold(
    data: bytes, secrets: Mapping[str, str], is_a_name: Callable[[str], bool] | None
) -> tuple[bytes, set[str]]:
    """The data without the secrets, and the variables whose values it had.

    `is_a_name` says whether the model's own structure or code has a word, which then stays. Without
    it, the data may be of any kind, such as a vocabulary, and only what is unmistakable is blanked.
    """
    found = set()
    for name, raw in secrets.items():
        value = raw.strip()
        is_long = len(value) >= _UNMISTAKABLE
        for before, secret, after in _forms(raw, is_long) if is_long or is_a_name else ():
            if before + secret + after not in data:
                continue
            if os.path.lexists(value) or (is_a_name and is_a_name(value)):
                break
            data = data.replace(before + secret + after, before + b"*" * len(secret) + after)
            found.add(name)
    return data, found


def _forms(raw: str, is_long: bool) -> Iterator[tuple[bytes, bytes, bytes]]:
    """How a pickle and JSON spell it. There a whole string follows its length, or a quote."""
    for text in {raw, raw.strip()}:
        plain = os.fsencode(text)
        escaped = os.fsencode(json.dumps(text, ensure_ascii=False)[1:-1])
        if is_long:
            yield from ((b"", each, b"") for each in {plain, escaped})
        else:
            yield from ((bytes([len(plain) % 256]), plain, b""), (b'"', escaped, b'"'))
