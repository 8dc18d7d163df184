"""The error that ends a job or a route, and the user's line that caused it."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from offramp.snapshot.origin import origin

_MAX_SUMMARY = 400
_MAX_TEXT = 1000
_INNERMOST = 4
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class NoRoom(Exception):
    """The worker's disk is full, and the job must be tried again."""


class NotApplicable(Exception):
    """A route has nothing to offer for this model that an earlier one did not."""


class Refusal(Exception):
    """Why a model, or a route for it, gives no file. docs/reference/validation.md has the codes."""

    def __init__(
        self,
        code: str,
        message: str,
        lines: str = "",
        inputs: Sequence[tuple[Any, ...]] = (),
        wrong_at: Sequence[Mapping[str, int]] = (),
    ) -> None:
        """A file gave a wrong answer for `inputs`, and for probes with the sizes `wrong_at`."""
        super().__init__(message)
        self.code = code
        self.message = message
        self.lines = lines
        self.inputs = inputs
        self.wrong_at = wrong_at


class TooSlow(Refusal):
    """An axis that nobody asked for would cost many times the export's usual time."""

    def __init__(self) -> None:
        message = "Following other sizes through this model is slow. To wait, declare the axes."
        super().__init__("conversion_failed", message)


@contextmanager
def in_part(name: str) -> Iterator[None]:
    """Says which of a model's parts a refusal is about."""
    try:
        yield
    except Refusal as refusal:
        refusal.message = f"In the part {name!r}: {refusal.message}" if name else refusal.message
        raise


def place(frames: Iterable[traceback.FrameSummary] | None = None) -> str:
    """The innermost line of the model among the frames or on the stack, as ` (net.py:41)`."""
    innermost_first = list(traceback.extract_stack() if frames is None else frames)[::-1]
    for frame in innermost_first:
        if frame.name == "results" and origin(frame.filename) == "runtime":
            break  # Frames beyond are the caller's, not the model's.
        if origin(frame.filename) == "user" or _is_modelling(frame.filename):
            return f" ({Path(frame.filename).name}:{frame.lineno})"
    return ""


def _is_modelling(filename: str) -> bool:
    return origin(filename) == "library" and "/models/" in filename


def causes(error: BaseException) -> list[BaseException]:
    """An error, then the one that it was raised from, and so on."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def frames_of(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames of an error, followed by those of its causes."""
    return [frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]


def format_user_lines(frames: Iterable[traceback.FrameSummary]) -> str:
    return "".join(traceback.format_list([f for f in frames if origin(f.filename) == "user"]))


def user_lines(error: BaseException) -> str:
    return format_user_lines(frames_of(error))


def short_traceback(error: BaseException) -> str:
    """The model's frames, the innermost few, and the start of the first cause's own text."""
    frames, cause = frames_of(error), causes(error)[-1]
    outer = [frame for frame in frames[:-_INNERMOST] if origin(frame.filename) != "runtime"]
    text = _COLOURS.sub("", str(cause)).strip()
    lines = traceback.format_list([*outer[-_INNERMOST:], *frames[-_INNERMOST:]])
    return f"{''.join(lines)}{type(cause).__name__}: {_cut(text, _MAX_TEXT)}"


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."


def summary(error: BaseException) -> str:
    """One line for an error. Exporters wrap the cause in pages of advice."""
    while error.__cause__ is not None and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    text = _COLOURS.sub("", str(error)).strip()
    if text.startswith("The following operation failed in the TorchScript interpreter"):
        text = text.splitlines()[-1]
    text = " ".join(text.split("\n\n")[0].split())
    if "[ONNXRuntimeError]" in text:
        return _in_runtime(text)
    return f"{type(error).__name__}: {_cut(text, _MAX_SUMMARY)}".rstrip(".: ")


def _in_runtime(text: str) -> str:
    """Without onnxruntime's codes, and the paths and signatures of its source."""
    node = re.search(r"running (\w+) node\. Name:'(.*?)' Status", text)
    if node and " must " in node[2]:
        return f"an error that says: {node[2]}"
    where = f"in its node {node[1]}" if node else "when it is loaded or called"
    return f"an error in onnxruntime, {where}"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more


def refusal_for(error: BaseException, code: str, subject: str, advice: str = "") -> Refusal:
    message = f"{subject} raised {summary(error)}{place(frames_of(error))}. {advice}"
    return Refusal(code, message.strip(), user_lines(error))
