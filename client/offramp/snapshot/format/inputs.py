"""What a model is run on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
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

    def to_fields(self) -> dict[str, Any]:
        """Without the fields that are unused and that an older worker does not know."""
        newer = ("recorded", "prepare", "accept_reduced")
        return {key: value for key, value in vars(self).items() if key not in newer or value}


def read_inputs(folder: Path, description: Description) -> Inputs:
    """The inputs of a snapshot with a named architecture."""
    extras = load_tensors(folder / EXTRAS) if (folder / EXTRAS).exists() else {}
    given = tree.decode(description.inputs, extras.__getitem__)
    try:
        raw = Inputs(**given)
        checks, recorded = (
            tuple((tuple(args), dict(kwargs)) for args, kwargs in calls)
            for calls in (raw.check_inputs, raw.recorded)
        )
        return Inputs(tuple(raw.args), dict(raw.kwargs), checks, raw.expected_outputs, recorded)
    except (TypeError, ValueError) as error:
        raise SnapshotError(
            "The snapshot's `inputs` must be an object with `args` (a list) or `kwargs` (an "
            f"object): {error}"
        ) from None
