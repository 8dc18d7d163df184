"""The runs that a token is limited to."""

from __future__ import annotations

import re
from dataclasses import dataclass

import sqlalchemy as sa

_PATTERN = re.compile(r"[A-Za-z0-9._=+*?-]{1,128}")


@dataclass(frozen=True)
class Scope:
    patterns: tuple[str, ...] | None = None
    """With `*` for any characters and `?` for one. None stands for every run."""

    @staticmethod
    def parse(text: str) -> Scope:
        patterns = tuple(text.split(","))
        if not all(map(_PATTERN.fullmatch, patterns)):
            raise ValueError("`runs=` takes names of runs, with any `*` and `?`, between commas")
        return Scope(patterns)

    @property
    def is_limited(self) -> bool:
        return self.patterns is not None

    def has(self, run: str) -> bool:
        return self.patterns is None or re.fullmatch(self._expression, run) is not None

    def holds_for(self, run: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        """`has`, as a query's condition. SQLite's LIKE would ignore case."""
        return sa.true() if self.patterns is None else run.regexp_match(f"^({self._expression})$")

    @property
    def _expression(self) -> str:
        meanings = str.maketrans({"*": ".*", "?": ".", ".": "[.]", "+": "[+]"})
        return "|".join(pattern.translate(meanings) for pattern in self.patterns or ())
