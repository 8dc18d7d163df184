"""One snapshot for a caller who waits for it, and keeps nothing for a next one."""

from __future__ import annotations

from typing import Any

from offramp.errors import UsageError
from offramp.snapshot import take
from offramp.snapshot.format.description import Captured, Lineage
from offramp.snapshot.in_place import InPlace
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit import evaluation, families, parts
from offramp.submit.arguments import ExportOptions
from offramp.submit.evidence import Evidence
from offramp.submit.files import Files
from offramp.submit.watching import Watched


def snapshot(model: Any, args: Any, kwargs: Any, options: ExportOptions) -> InPlace:
    """A live model runs its example for it."""
    args, kwargs, options = families.completed(model, args, kwargs, options, watched := Watched())
    request, called = parts.parse(
        model := families.module_of(model), args, kwargs, options, watched
    )
    request = evaluation.added(Files().added(request, options), options.get("evaluation"))
    state_dict, lineage = options.get("state_dict"), None
    inventory = None if model is None else Inventory.of(model)
    if inventory and state_dict is None and inventory.is_sharded:
        raise UsageError(
            "One rank has only a part of a sharded model. Pass whole weights as `state_dict=`, or "
            "submit it to a server from every rank."
        )
    weights = take.list_weights(inventory, state_dict)
    if inventory and request.architecture:
        evidence = Evidence.of(request, inventory, weights, called, state_dict)
        if options.get("require_proof") is not False:
            evidence = evidence.with_example_run(Inventory.of)
            is_captured = isinstance(request.architecture, Captured)
            lineage = Lineage(why_none=evidence.problem or "") if is_captured else None
        request, inventory, weights = evidence.added(), evidence.inventory, evidence.weights
    return InPlace(request, inventory, weights, lineage)
