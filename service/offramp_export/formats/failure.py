"""The refusal for a route that raised: which operator is to blame, and which line called it."""

from __future__ import annotations

import re
import traceback
from contextlib import suppress
from typing import Any

import torch

from offramp.snapshot.origin import origin
from offramp_export.internals import OperatorMode, backward_passes
from offramp_export.reference.reference import Reference
from offramp_export.refusal import (
    Refusal,
    causes,
    format_user_lines,
    frames_of,
    place,
    refusal_for,
)

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_NO_TRANSLATION = re.compile(
    r"No ONNX function found for <OpOverload\(op='\w+\.(\w+)'|Exporting the operator '\w+::(\w+)'"
)
_NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)\(\d+\) node")
_LOGGED = "The job's log has the details."
_CURE = "Compute that step another way, or ask for formats=['torchscript']."


def route_failed(error: Exception, route: str, reference: Reference) -> Refusal:
    """A refusal with the code `conversion_failed`."""
    if gradient := _gradient(reference):
        return gradient
    text, node = " ".join(map(str, causes(error))), _node_being_translated(error)
    frames = [
        traceback.FrameSummary(file, int(line), name)
        for file, line, name in _FRAME.findall(getattr(node, "stack_trace", None) or "")
    ]
    if found := _NO_TRANSLATION.search(text):
        operator = found[1] or found[2]
        problem = f"ONNX has no translation of the operator {operator}"
        problem += " for complex numbers" if "complex-valued" in text else ""
    elif found := _NO_KERNEL.search(text):
        operator = found[1].lower()
        problem = f"onnxruntime has no {found[1]} for this dtype"
    elif node is not None:
        operator = getattr(node.target, "__name__", "").partition(".")[0]
        problem = f"The exporter cannot translate this use of the operator {operator}"
    else:
        return _stopped(error, route)
    calls = _Calls(operator, frames[-1:])
    with suppress(Exception), calls:
        reference.run(reference.base.inputs)
    frames = next(iter(calls.stacks.values())) if len(calls.stacks) == 1 else frames
    return Refusal(
        "conversion_failed", f"{problem}{place(frames)}. {_CURE}", format_user_lines(frames)
    )


def _stopped(error: Exception, route: str) -> Refusal:
    """What an exporter says is meant for its own developers, and goes to the log."""
    frames = frames_of(error)
    if isinstance(error, Refusal) or (frames and origin(frames[-1].filename) == "user"):
        return refusal_for(error, "conversion_failed", f"The route '{route}'")
    problem = f"PyTorch's exporter cannot follow the model{place(frames)} by the route '{route}'"
    if "[ONNXRuntimeError]" in str(error):
        problem = f"onnxruntime does not accept the graph of the route '{route}'"
    return Refusal("conversion_failed", f"{problem}. {_LOGGED}", format_user_lines(frames))


def _node_being_translated(error: BaseException) -> torch.fx.Node | None:
    """The exporter's error names it only in prose, but its frames still hold it."""
    for cause in causes(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code.co_name == "_translate_fx_graph":
                return frame.f_locals.get("node")
    return None


def _gradient(reference: Reference) -> Refusal | None:
    """No exporter records a backward pass, and each fails in its own obscure way."""
    with suppress(Exception), backward_passes() as passes:
        reference.run(reference.base.inputs)
    if not passes:
        return None
    return Refusal(
        "conversion_failed",
        f"{reference.flat.method}() takes a gradient with torch.autograd{place(passes[0])}, and a "
        "file can hold only a forward pass. Write the derivative out as a formula, or export a "
        "method that returns only the value.",
        format_user_lines(passes[0]),
    )


class _Calls(OperatorMode):
    """Finds the lines that call an operator. The exporter knows only those in a `forward`."""

    def __init__(self, operator: str, within: list[traceback.FrameSummary]) -> None:
        super().__init__()
        self.stacks: dict[str, list[traceback.FrameSummary]] = {}
        self._operator = operator.lstrip("_")
        self._within = {(frame.filename, frame.lineno) for frame in within}

    def run(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._operator in name:
            stack = traceback.extract_stack()
            if self._within <= {(frame.filename, frame.lineno) for frame in stack}:
                self.stacks.setdefault(place(stack), stack)
        return operator(*args, **kwargs)
