"""Applies the user's `prepare=`, and finds out what the trainer's outputs still prove then."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from offramp.snapshot.weights.wrappers import inner_module
from offramp_export.evidence import trainer
from offramp_export.evidence.calls import Call
from offramp_export.evidence.outputs import Comparison
from offramp_export.model.flat import Method, Outputs
from offramp_export.refusal import Refusal, refusal_for

_BOTH = "The files match the trainer's outputs, which `prepare` does not change."
_IN_TWO_STEPS = (
    "Before `prepare`, the worker's model matched the trainer's outputs. The files match that "
    "model after `prepare`, which computes something else."
)
_ONLY_FILES = (
    "The files match the worker's model after `prepare`. It was not compared with the trainer's."
)


@dataclass(frozen=True)
class Applied:
    before: trainer.Comparisons | None = None
    """If it changes the outputs, how the model compared with the trainer's before it."""

    def covers(self, is_compared: bool) -> str:
        """A sentence on what was compared with what."""
        return _ONLY_FILES if not is_compared else _BOTH if self.before is None else _IN_TWO_STEPS


class Earlier:
    """A method before `prepare`. It is run and not judged, since `prepare` may mend it."""

    def __init__(self, comparison: Comparison, calls: Sequence[Call]) -> None:
        self._tolerance = comparison.tolerance
        self._calls = [call for call in calls if call.recorded.outputs]
        self._outputs = _outputs(comparison.method, self._calls)
        pairs = zip(self._calls, self._outputs, strict=False)
        self._findings = trainer.compare(comparison, list(pairs))

    def compared_with(self, later: Method) -> Applied:
        if not self._outputs:
            return Applied()
        after = _outputs(later, self._calls)
        is_unchanged = after and all(map(self._tolerance.is_close, self._outputs, after))
        return Applied(None if is_unchanged else self._findings)


def apply(prepare: Callable[[nn.Module], Any], model: nn.Module) -> nn.Module:
    try:
        result = prepare(model)
    except Exception as error:
        raise refusal_for(error, "bad_options", "`prepare`") from error
    if result is not None and not isinstance(result, nn.Module):
        raise Refusal(
            "bad_options",
            f"`prepare` returns a {type(result).__name__}. Return a module, or nothing.",
        )
    return inner_module(model if result is None else result).eval()


def _outputs(method: Method, calls: Sequence[Call]) -> list[Outputs]:
    with suppress(Exception):
        return [method.outputs(call.arguments) for call in calls]
    return []
