"""A job's name from a template such as `epoch={epoch}-loss={loss/val:.3f}`."""

from __future__ import annotations

import string
from collections.abc import Mapping

from offramp.config import names
from offramp.errors import UsageError

_COUNTERS = ("epoch", "step")


class NameTemplate:
    """Unlike `str.format`, it takes a whole field as the key, so a metric may have any name."""

    def __init__(self, template: str) -> None:
        names.check_label("`name`", template)
        try:
            self._parts = list(string.Formatter().parse(template))
            for _, key, spec, _ in self._parts:
                if key == "":
                    raise ValueError("a field has no name")
                format(0 if key in _COUNTERS else 0.0, spec or "")
        except ValueError as error:
            raise UsageError(f"The `name` template {template!r} is malformed: {error}.") from None

    @property
    def metrics(self) -> list[str]:
        return [key for _, key, _, _ in self._parts if key and key not in _COUNTERS]

    def render(self, values: Mapping[str, float]) -> str:
        text = ""
        for literal, key, spec, _ in self._parts:
            text += literal
            if key and key in values:
                text += format(values[key], spec or ("d" if key in _COUNTERS else ".4g"))
            elif key:
                text += "none"
        return text[: names.MAX_LABEL]
