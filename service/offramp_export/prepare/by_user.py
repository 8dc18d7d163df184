"""Applies the user's `prepare=`, and finds out what the trainer's outputs still prove then."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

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
    method: Method
    before: trainer.Comparisons | None = None
    """If it changes the outputs, how the model compared with the trainer's before it."""

    def covers(self, is_compared: bool) -> str:
        """A sentence on what was compared with what."""
        return _ONLY_FILES if not is_compared else _BOTH if self.before is None else _IN_TWO_STEPS


def apply(
    prepare: Callable[[nn.Module], Any], comparison: Comparison, calls: Sequence[Call]
) -> Applied:
    """The model before it is only run, and not judged: `prepare` may be there to mend it."""
    method, proving = comparison.method, [call for call in calls if call.recorded.outputs]
    before = _outputs(method, proving)
    findings = trainer.compare(comparison, list(zip(proving, before, strict=False)))
    try:
        result = prepare(method.model)
    except Exception as error:
        raise refusal_for(error, "bad_options", "`prepare`") from error
    if result is not None and not isinstance(result, nn.Module):
        raise Refusal(
            "bad_options",
            f"`prepare` returns a {type(result).__name__}. Return a module, or nothing.",
        )
    method = replace(method, model=(method.model if result is None else result).eval())
    if not before:
        return Applied(method)
    after = _outputs(method, proving)
    is_unchanged = after and all(map(comparison.tolerance.is_close, before, after))
    return Applied(method, None if is_unchanged else findings)


def _outputs(method: Method, calls: Sequence[Call]) -> list[Outputs]:
    with suppress(Exception):
        return [method.outputs(call.arguments) for call in calls]
    return []
