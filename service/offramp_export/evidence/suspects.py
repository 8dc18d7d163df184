"""Names what may differ between the trainer and the worker, once their outputs do."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import PurePath
from types import FrameType
from typing import Any, Self
from unittest import mock

from torch import nn

from offramp.snapshot.origin import is_user_module, origin
from offramp.snapshot.rebuild.absent import is_absent
from offramp_export.refusal import some
from offramp_export.request import Request, Trainer

_FILE_FUNCTIONS = (
    *((owner, "open") for owner in (builtins, io, os)),
    *((os, name) for name in ("stat", "access", "listdir", "scandir")),
)
_HELPERS = ("os", "posixpath", "genericpath", "pathlib", "glob", "collections.abc", __name__)


class Lookups(ExitStack):
    """While it is entered, notes the variables and missing files that the user's code asks for."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[str, None] = {}

    def __enter__(self) -> Self:
        environment: Any = type(os.environ)
        read = environment.__getitem__

        def get(variables: Any, name: Any) -> Any:
            self._note(f"reads the environment variable {os.fsdecode(name)}")
            return read(variables, name)

        self.enter_context(mock.patch.object(environment, "__getitem__", get))
        for owner, name in _FILE_FUNCTIONS:
            self.enter_context(mock.patch.object(owner, name, self._noting(getattr(owner, name))))
        return self

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = False
            try:
                result = function(*args, **kwargs)
                return result
            finally:
                if result is False and args:
                    self._note(f"looks for the file {args[0]}")

        return call

    def _note(self, text: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_globals.get("__name__") in _HELPERS:
            frame = frame.f_back
        if frame is not None and origin(frame.f_code.co_filename) == "user":
            where = f"{PurePath(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self.found[f"The model {text} ({where}), which does not travel."] = None


def of(request: Request, lookups: Lookups, is_read: Callable[[str], bool]) -> str:
    trainer = request.trainer
    found = [*trainer.differing_libraries(), *list(lookups.found)[:8]]
    if sets := sorted(set(filter(is_read, _sets(request.model)))):
        found.append(f"It may walk a set, whose order differs between processes: {some(sets)}.")
    if trainer.patches:
        found.append(f"The trainer has patched {some([_name(*p) for p in trainer.patches])}.")
    if request.inputs.prepare is not None:
        found.append("If `prepare` is meant to change the result, pass require_proof=False.")
    return " ".join(found) or (
        "Look for state that does not travel: a patch, a setting or a hook in an installed "
        "library, the order of a set, or something that was changed since that call."
    )


def absent_patches(trainer: Trainer) -> list[str]:
    return [
        f"The trainer has patched {_name(*patch)} with code that the worker lacks."
        for patch in trainer.patches
        if is_absent(patch[2])
    ]


def _name(owner: Any, name: str, value: Any) -> str:
    return f"{owner.__name__}.{name}"


def _sets(model: nn.Module) -> Iterator[str]:
    """The attributes and globals that are sets of strings. Numbers hash alike in every process."""
    for module in (each for each in model.modules() if is_user_module(type(each).__module__)):
        namespace = getattr(getattr(type(module), "forward", None), "__globals__", {})
        for holder in (vars(module), vars(type(module)), namespace):
            for name, value in holder.items():
                is_set = type(value) in (set, frozenset) and name != "_non_persistent_buffers_set"
                if is_set and sum(isinstance(item, str) for item in value) > 1:
                    yield name
