"""Finds the formats that a job asks for, and puts them in the order in which they can be made."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from functools import cache
from importlib import metadata
from typing import Any

from offramp.snapshot.options import CHECKPOINTS, FORMATS_GROUP, GENERATE
from offramp_export.formats.base import Format
from offramp_export.formats.generate.variants import VARIANTS
from offramp_export.refusal import Refusal, summary

Formats = dict[str, type[Format]]

_LLAMA_CPP = " Offramp's deploy/install-llama-cpp does that, with llama.cpp's converter."


def wanted(names: Collection[str]) -> Formats:
    """Those that are graphs.

    Beside `onnx-generate`, a variant is of its graphs, and of `model.onnx` if that is named.
    """
    found = {name: load(name) for name in names if name not in CHECKPOINTS}
    for name in VARIANTS.keys() & found.keys() if GENERATE in found else ():
        found[name.replace("onnx", GENERATE)] = VARIANTS[name]
        if "onnx" not in found:
            del found[name]
    return found


def in_order(kinds: Mapping[str, Any]) -> dict[str, Any]:
    """With those that they are made from, each before the ones that need it."""
    ordered: dict[str, Any] = {}

    def add(name: str, kind: Any) -> None:
        if kind.needs:
            add(kind.needs, load(kind.needs))
        ordered.setdefault(name, kind)

    # Converting to ONNX can fix sizes in the program that pt2 saves.
    for name in sorted(kinds, key=lambda name: (name != "pt2", name)):
        add(name, kinds[name])
    return ordered


@cache
def _points() -> metadata.EntryPoints:
    return metadata.entry_points(group=FORMATS_GROUP)


def load(name: str) -> Any:
    known = sorted(_points().names)
    if name not in known:
        close = "".join(f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, known, 1))
        message = f"No worker has the format {name!r}.{close} This one has: {', '.join(known)}."
        raise Refusal("bad_options", message)
    try:
        return _points()[name].load()
    except Exception as error:
        extras = "".join(f" Install its extra `{each}`." for each in _points()[name].extras)
        extras += _LLAMA_CPP * name.startswith("gguf")
        message = f"The worker cannot load the format {name!r}: {summary(error)}.{extras}"
        raise Refusal("missing_package", message) from error
