"""The parts that have no calls of their own, and get those that the whole model makes to them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.interception import Around, Interception
from offramp.snapshot.nesting import map_tensors
from offramp_export.evidence.calls import Call
from offramp_export.model.flat import Method
from offramp_export.plan.part import Part, plan
from offramp_export.prepare.preparation import Prepared
from offramp_export.refusal import Refusal
from offramp_export.request import Request

_MOST_PER_CALL = 4


@contextmanager
def intercepted(method: Method, around: Around) -> Iterator[None]:
    """A module's hooks count as its own, as they do in its files."""
    name = "_call_impl" if method.name == "forward" else method.name
    interception = Interception(method.model, name, around)
    try:
        yield
    finally:
        interception.remove()


def calls_to(method: Method, whole: Part) -> list[Call]:
    found: list[Call] = []
    for outer in (each for each in whole.calls if each.outputs):
        made: list[Any] = []

        def note(function: Callable[..., Any], args: Any, kwargs: Any, made: Any = made) -> Any:
            made.append(map_tensors((args, kwargs), lambda tensor: tensor.detach().clone()))
            return function(*args, **kwargs)

        with intercepted(method, note):
            whole.prepared.method.outputs(outer.call.arguments)
        found += [
            Call(f"its call {number} in {outer.name}", RecordedCall(call))
            for number, call in enumerate(made[:_MOST_PER_CALL])
        ]
    return found


def part(request: Request, method: Method, whole: Part) -> Part:
    if not (calls := calls_to(method, whole)):
        raise Refusal(
            "bad_inputs",
            f"The part {request.part!r} has no calls of its own, and the model's do not reach "
            f"{request.options.method}. Watch it with exporter.watch(model, parts=...), or give "
            "it an example with offramp.Part(method, args).",
        )
    inherited: Prepared = replace(whole.prepared, by_user=None, outputs_before={})
    own = replace(inherited, request=request, method=method, calls=calls, whole_calls=calls)
    return plan(own, whole)
