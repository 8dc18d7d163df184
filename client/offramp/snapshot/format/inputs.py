"""What a model is run on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from offramp.errors import SnapshotError
from offramp.snapshot.format import tree
from offramp.snapshot.format.description import EXTRAS, Description
from offramp.snapshot.format.tensors import load_tensors

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    check_inputs: tuple[Call, ...] = ()
    """More calls to validate on."""
    expected_outputs: Any = None
    """What the trainer itself got for the example."""
    recorded: tuple[Call, ...] = ()
    """Calls that the trainer recorded, with blanks for their tensors, which have files of their
    own. With no `args` and no `kwargs`, the first is the example."""
    prepare: Callable[..., Any] | None = None
    """Applied to the worker's copy of the model. It may return another."""
    accept_reduced: Callable[..., Any] | None = None
    """Judges a reduced file by its outputs and those in float32."""
    score: Callable[..., Any] | None = None
    """That of an evaluation, whose batches have a file of their own."""
    parts: dict[str, Inputs] = field(default_factory=dict)
    """What the user wrote for each. Their recorded calls are among those above."""

    def to_fields(self) -> dict[str, Any]:
        """Without the fields that are unused and that an older worker does not know."""
        newer = ("recorded", "prepare", "accept_reduced", "score", "parts")
        fields = vars(self) | {"parts": {n: each.to_fields() for n, each in self.parts.items()}}
        return {key: value for key, value in fields.items() if key not in newer or value}

    @staticmethod
    def of_fields(fields: dict[str, Any]) -> Inputs:
        raw = Inputs(**fields)
        checks, recorded = (
            tuple((tuple(args), dict(kwargs)) for args, kwargs in calls)
            for calls in (raw.check_inputs, raw.recorded)
        )
        parts = {name: Inputs.of_fields(each) for name, each in fields.get("parts", {}).items()}
        args, kwargs = tuple(raw.args), dict(raw.kwargs)
        return replace(
            raw, args=args, kwargs=kwargs, check_inputs=checks, recorded=recorded, parts=parts
        )


def read_inputs(folder: Path, description: Description) -> Inputs:
    """The inputs of a snapshot with a named architecture."""
    extras = load_tensors(folder / EXTRAS) if (folder / EXTRAS).exists() else {}
    given = tree.decode(description.inputs, extras.__getitem__)
    try:
        return replace(Inputs.of_fields(given), prepare=None, accept_reduced=None, score=None)
    except (TypeError, ValueError, AttributeError) as error:
        raise SnapshotError(
            "The snapshot's `inputs` must be an object with `args` (a list) or `kwargs` (an "
            f"object): {error}"
        ) from None
