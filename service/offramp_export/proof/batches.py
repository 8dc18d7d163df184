"""Cuts recorded batches down to what a worker's processor runs in moments."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from torch import Tensor, nn

from offramp.snapshot.format.samples import RecordedCall, batch_size
from offramp.snapshot.nesting import leaves, map_tensors
from offramp.snapshot.options import AUTO, Options
from offramp_export.model.signature import Tensors
from offramp_export.model.state import State
from offramp_export.proof.recorded import treats_rows_alone
from offramp_export.reference.observe import Observation
from offramp_export.reference.sizes import WIDE

_FEWEST_ROWS = 3


def shortened(
    calls: Sequence[RecordedCall], model: nn.Module, options: Options, *, has_example: bool
) -> list[RecordedCall]:
    """With `has_example` the first is the example, whose batch stays if its axes were written."""
    fixed = list(calls[:1]) if has_example and options.dynamic_axes != AUTO else []
    free = calls[len(fixed) :] if options.dynamic_axes else []
    long = next((call for call in free if batch_size(call.tensors) > _FEWEST_ROWS), None)
    rows = long and _affordable_rows(long.first_rows(_FEWEST_ROWS), model, options.method)
    if not rows:
        return list(calls)
    return fixed + [c.first_rows(rows) if batch_size(c.tensors) > rows else c for c in free]


def _affordable_rows(few: RecordedCall, model: nn.Module, method: str) -> int | None:
    """None if the rows of a batch cannot be taken apart."""
    function = model.eval() if method == "forward" else getattr(model.eval(), method, None)

    def run(tensors: Tensors) -> Tensors:
        supply = iter(tensors)
        args, kwargs = map_tensors(few.call, lambda _: next(supply).clone())
        with State(model):
            result = function(*args, **kwargs)  # type: ignore[misc]
            return tuple(leaf.clone() for _, leaf in leaves(result) if isinstance(leaf, Tensor))

    with suppress(Exception):
        with Observation() as seen:
            outputs = run(tuple(few.tensors))
        rows = max(_FEWEST_ROWS, _FEWEST_ROWS * WIDE // max(seen.work, 1))
        is_by_row = all(output.shape[:1] == (_FEWEST_ROWS,) for output in outputs)
        if is_by_row and treats_rows_alone(run, tuple(few.tensors)):
            return rows
    return None
