"""The arguments of a torch function, in which a tensor may even be the bound of a slice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def substituted(tree: Any, change: Callable[[Any], Any], kind: type) -> Any:
    """A function's arguments, with each instance of `kind` changed."""

    def inside(items: Iterable[Any]) -> Iterator[Any]:
        return (substituted(item, change, kind) for item in items)

    match tree:
        case _ if isinstance(tree, kind):
            return change(tree)
        case slice():
            return slice(*inside((tree.start, tree.stop, tree.step)))
        case tuple():
            return tuple(inside(tree))
        case list():
            return list(inside(tree))
        case dict():
            return dict(zip(tree, inside(tree.values()), strict=True))
    return tree
