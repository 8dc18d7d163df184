"""Takes the labels out of the calls, if they serve for nothing but a loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from offramp.snapshot import labels
from offramp.snapshot.format.samples import RecordedCall, batch_size
from offramp_export.evidence.calls import Call
from offramp_export.model.flat import Method, Outputs
from offramp_export.reference.compare import Tolerance

_ROWS = 8


def without_labels(calls: Sequence[Call], method: Method) -> list[Call]:
    """If the other outputs depend on them in any call, they stay in all."""
    bare = [
        _without_labels(call, method) if call.recorded.sample.labels else call for call in calls
    ]
    return list(calls) if None in bare else list(filter(None, bare))


def _without_labels(call: Call, method: Method) -> Call | None:
    recorded, names = call.recorded, call.recorded.sample.labels

    def bare(call: RecordedCall) -> RecordedCall:
        return replace(call, call=labels.removed(method.model, method.name, call.call, names))

    few = [recorded.first_rows(_ROWS)] if batch_size(recorded.tensors) > _ROWS else []
    for tried in (*few, recorded):  # Not every batch can be cut.
        try:
            before, after = method.outputs(tried.call), method.outputs(bare(tried).call)
        except Exception:
            continue
        if (paths := _surviving(before, after)) is None:
            return None
        kept = {
            msgspec.structs.replace(output, path=paths[output.path]): values
            for output, values in zip(recorded.sample.outputs, recorded.outputs, strict=True)
            if output.path in paths
        }
        sample = msgspec.structs.replace(recorded.sample, outputs=tuple(kept), had_labels=True)
        return replace(
            call, recorded=replace(bare(recorded), sample=sample, outputs=[*kept.values()])
        )
    return None


def _surviving(before: Outputs, after: Outputs) -> dict[str, str] | None:
    """The new path of each output that is still there. None unless only losses have gone."""
    paths: dict[str, str] = {}
    for new, ours in after.items():
        free = (path for path in sorted(before, key=lambda p: p != new) if path not in paths)
        same = (old for old in free if Tolerance(0).compare(before[old], ours).passes)
        if (old := next(same, None)) is not None:
            paths[old] = new
    gone = [path for path in before if path not in paths]
    if not all(labels.is_loss(path, before[path]) for path in gone):
        return None
    # With labels a model may return its loss alone, and without them its predictions.
    new_ones = [path for path in after if path not in paths.values()]
    is_swap = not paths and not any(labels.is_loss(path, after[path]) for path in new_ones)
    return paths if after and (is_swap or not new_ones) else None
