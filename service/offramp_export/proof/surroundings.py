"""Finds the environment variables and files on which the result depends, and which a worker lacks.

The model is watched as it runs its example. For each that the trainer had, it is then run as if
the worker had it too.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any
from unittest import mock

from offramp.snapshot.capture.bytecode import mentions
from offramp.snapshot.format.surroundings import OFF, Surroundings, hashed
from offramp.snapshot.origin import origin
from offramp_export.refusal import Refusal

_FILE_FUNCTIONS = (
    *((owner, "open") for owner in (builtins, io, os)),
    *((os, name) for name in ("stat", "lstat", "access", "listdir", "scandir")),
)
_HELPERS = (
    "os",
    "os.path",
    "posixpath",
    "genericpath",
    "pathlib",
    "glob",
    "collections.abc",
    "_collections_abc",
    "torch.serialization",
)
_NOT_THE_MODEL = (
    "importlib",
    "_frozen_importlib",
    "linecache",
    "torch.nn",
    "torch._",
    "offramp_export.model",
)
_ON = ("1", "true", "True", "yes", "on", "2", "0.5")
_MOST_CONSTANTS = 40
_CURE = "call exporter.watch(model), so that the export is compared with the trainer's outputs"

Outcome = Callable[[], bool | None]
"""Runs the example. Whether the result is as it was, or None if the model raised."""


@dataclass(frozen=True)
class Lookup:
    where: str
    is_users: bool
    is_direct: bool
    """Whether the model's code asked itself, and not some function of Python's or torch's."""
    constants: frozenset[str]
    """Values with which the function that asked may compare the answer."""


class Lookups:
    def __init__(self) -> None:
        self.variables: dict[str, Lookup] = {}
        self.files: dict[str, Lookup] = {}
        """Those that the worker does not have, or that a job may not read."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        environment: Any = type(os.environ)
        read = environment.__getitem__

        def get(variables: Any, name: Any) -> Any:
            _note(self.variables, os.fsdecode(name))
            return read(variables, name)

        def on_missing(name: str, path: str, original: Callable[[str], Any]) -> None:
            _note(self.files, path)

        with mock.patch.object(environment, "__getitem__", get), _missing_files(on_missing):
            yield

    def suspects(self, trainer: Surroundings | None) -> list[str]:
        """A sentence for each lookup whose answer may have been another in the trainer."""
        return [
            *(
                f"The model reads the environment variable {name}{lookup.where}, which is set in "
                "the trainer and does not travel."
                for name, lookup in self.variables.items()
                if (hashed(name) in trainer.variables if trainer else lookup.is_users)
            ),
            *(
                f"The model looks for the file {path}{lookup.where}, which does not travel."
                for path, lookup in self.files.items()
                if lookup.is_direct and (trainer is None or _exists(trainer, path) is not False)
            ),
        ]

    def check(self, trainer: Surroundings, outcome: Outcome, warn: Callable[[str], None]) -> None:
        for name, lookup in self.variables.items():
            if hashed(name) not in trainer.variables:
                continue
            is_off = hashed(name) in trainer.variables_off
            values = (
                (*OFF, "False") if is_off else (*_ON, *sorted(lookup.constants)[:_MOST_CONSTANTS])
            )
            text = (
                f"The model reads the environment variable {name}{lookup.where}, which is set in "
                "the trainer"
            )
            if _variable_matters(name, values, outcome):
                raise Refusal(
                    "reads_environment",
                    f"{text}, and the result depends on it. Variables are never sent. Read it in "
                    "__init__ and keep it in an attribute.",
                )
            if lookup.is_users and not is_off:
                warn(f"{text}. No value that was tried changed the result. To be sure, {_CURE}.")
        for path, lookup in self.files.items():
            exists = _exists(trainer, path)
            if (
                exists is False
                or not (exists or lookup.is_direct)
                or not _file_matters(path, outcome)
            ):
                continue
            text = f"The model looks for the file {path}{lookup.where}"
            cure = "Read it in __init__ and keep its contents in an attribute or a buffer"
            if exists:
                message = f"{text}, which the trainer has. Files are never sent. {cure}."
                raise Refusal("reads_file", message)
            warn(f"{text}, and was exported as if there were none. {cure}, or {_CURE}.")


def _variable_matters(name: str, values: Sequence[str], outcome: Outcome) -> bool:
    results = []
    for value in values:
        with suppress(ValueError), mock.patch.dict(os.environ, {name: value}):
            results.append(outcome())
        if False in results:
            return True
    return True not in results  # Some values are no numbers, say. If all raise, nothing is known.


def _file_matters(path: str, outcome: Outcome) -> bool:
    """Pretend that it exists. The model then either tries to read it, or shows if it cares."""
    reads = []

    def on_missing(name: str, asked: str, original: Callable[[str], Any]) -> Any:
        if asked == path and name in ("stat", "lstat", "access"):
            return original(__file__ if PurePath(path).suffix else os.curdir)
        reads.append(asked == path)
        return None

    with _missing_files(on_missing):
        return not outcome() or any(reads)


@contextmanager
def _missing_files(on_missing: Callable[[str, str, Callable[[str], Any]], Any]) -> Iterator[None]:
    """Where a file is missing or forbidden, `on_missing` may give a result all the same."""

    def watched(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(path: Any = os.curdir, *args: Any, **kwargs: Any) -> Any:
            path = kwargs.pop("file", path)

            def instead() -> Any:
                mode = kwargs.get("mode", args[0] if args and name == "open" else "r")
                if isinstance(path, int) or (isinstance(mode, str) and "r" not in mode):
                    return None
                return on_missing(
                    name, os.fsdecode(path), lambda other: original(other, *args, **kwargs)
                )

            try:
                result = original(path, *args, **kwargs)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                if (pretended := instead()) is None:
                    raise
                return pretended
            return result if result is not False else instead() or False

        return call

    with ExitStack() as patches:
        for owner, name in _FILE_FUNCTIONS:
            patches.enter_context(
                mock.patch.object(owner, name, watched(name, getattr(owner, name)))
            )
        yield


def _note(found: dict[str, Lookup], name: str) -> None:
    """Note a lookup with the model's line that made it, unless an import or torch itself did."""
    frame: FrameType | None = sys._getframe(1)
    is_direct = True
    while frame is not None and origin(frame.f_code.co_filename) == "runtime":
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_NOT_THE_MODEL):
            return
        is_direct &= module == __name__ or module.startswith(_HELPERS)
        frame = frame.f_back
    if frame is not None and frame.f_code.co_name != "<module>":
        code = frame.f_code
        where = f" ({PurePath(code.co_filename).name}:{frame.f_lineno})"
        is_users = origin(code.co_filename) == "user"
        found.setdefault(name, Lookup(where, is_users, is_direct, _constants(code)))


def _constants(code: CodeType) -> frozenset[str]:
    numbers = [value for value in code.co_consts if type(value) in (int, float)]
    return mentions(code).strings | {str(n + step) for n in numbers for step in (-1, 0, 1)}


def _exists(trainer: Surroundings, path: str) -> bool | None:
    """Whether the trainer had the file, if its listings tell."""
    spellings = [PurePath(os.path.normpath(path))]
    here = PurePath(os.getcwd())  # noqa: PTH109
    if spellings[0].is_relative_to(here):  # A job's working folder is also its home.
        spellings = [base / spellings[0].relative_to(here) for base in (PurePath(), PurePath("~"))]
    answers = {_listed(trainer, spelling) for spelling in spellings}
    return True if True in answers else None if None in answers else False


def _listed(trainer: Surroundings, path: PurePath) -> bool | None:
    for entry in (path, *path.parents):
        if (names := trainer.folders.get(hashed(str(entry.parent)))) is not None:
            return (entry == path or None) if hashed(entry.name) in names else False
    return None
