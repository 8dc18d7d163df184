"""Builds HTML in which any plain string is text, so that nothing needs remembering to escape."""

from __future__ import annotations

import html
from collections.abc import Iterable
from typing import TypeAlias

Content: TypeAlias = "str | Iterable[Content] | None"


class Markup(str):
    """A string that is HTML already."""

    def __html__(self) -> str:
        """Tells Jinja so."""
        return self


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `text_anchor` for `text-anchor`."""
    opening = name
    for key, value in attributes.items():
        text = f"{value:.1f}" if isinstance(value, float) else str(value)
        opening += f' {key.rstrip("_").replace("_", "-")}="{html.escape(text)}"'
    return Markup(f"<{opening}>{render(content)}</{name}>")


def render(content: Content) -> Markup:
    if content is None or isinstance(content, Markup):
        return content or Markup()
    if isinstance(content, str):
        return Markup(html.escape(content))
    return Markup("".join(map(render, content)))
