"""Cuts recorded batches down to what a worker's processor runs in moments."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from offramp.snapshot.format.samples import RecordedCall, batch_size
from offramp.snapshot.options import AUTO, Options
from offramp_export.evidence.calls import Call
from offramp_export.model.flat import Method
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.observe import Observation
from offramp_export.reference.sizes import WIDE

_FEWEST_ROWS = 3


def shortened(calls: Sequence[Call], method: Method, options: Options) -> list[Call]:
    """The example comes first, and its batch stays if its axes were written."""
    free = calls[options.dynamic_axes != AUTO :] if options.dynamic_axes else []
    long = [c for c in free if not c.is_written and batch_size(c.recorded.tensors) > _FEWEST_ROWS]
    rows = _affordable_rows(long[0].recorded.first_rows(_FEWEST_ROWS), method) if long else None
    return [
        replace(call, recorded=call.recorded.first_rows(rows))
        if rows and call in long and batch_size(call.recorded.tensors) > rows
        else call
        for call in calls
    ]


def _affordable_rows(few: RecordedCall, method: Method) -> int | None:
    """None if the rows of a batch cannot be taken apart."""
    with suppress(Exception):
        with Observation() as seen:
            outputs = method.outputs(few.call)
        is_by_row = all(output.shape[:1] == (_FEWEST_ROWS,) for output in outputs.values())
        if is_by_row and treats_rows_alone(method, few):
            return max(_FEWEST_ROWS, _FEWEST_ROWS * WIDE // max(seen.work, 1))
    return None


def treats_rows_alone(method: Method, recorded: RecordedCall) -> bool:
    """Whether the first rows of a batch give the same result without the last one."""
    batch = batch_size(recorded.tensors)
    with suppress(Exception):
        whole, part = (
            method.outputs(each.call) for each in (recorded, recorded.first_rows(batch - 1))
        )
        by_row = [(t[:-1], part[path]) for path, t in whole.items() if t.shape[:1] == (batch,)]
        return batch > 1 and all(AverageTolerance(1e-2).compare(*pair).passes for pair in by_row)
    return False
