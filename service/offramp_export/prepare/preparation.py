"""Prepares a model for export, once. All later stages see the model as this leaves it."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot import prompts
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.options import CHECKPOINTS, GENERATE, needs_no_example
from offramp.snapshot.weights.wrappers import inner_module
from offramp_export.evidence import calls
from offramp_export.evidence.batches import shortened
from offramp_export.evidence.calls import EXAMPLE, Call
from offramp_export.evidence.labels import without_labels
from offramp_export.evidence.outputs import Comparison
from offramp_export.model import tensors
from offramp_export.model.flat import Method, Outputs
from offramp_export.prepare import by_user, configs, generation, hooks, steps
from offramp_export.prepare.kernels import replace_kernels
from offramp_export.progress import log
from offramp_export.reference.compare import PRECISION, AverageTolerance, Tolerance
from offramp_export.refusal import Refusal, in_part
from offramp_export.request import Request

IN_ONNX = re.compile(r"onnx(-generate)?(-fp16|-int[48])?")
_ROUNDING = 5
"""Merging changes the order of sums in every layer: the precision times this is allowed, as RMS."""


@dataclass(frozen=True)
class Prepared:
    """The whole model, or one of its parts."""

    request: Request
    method: Method
    calls: Sequence[Call]
    """Without labels, and cut to size. The example comes first."""
    whole_calls: Sequence[Call] = ()
    """The recorded ones, before they were cut."""
    replaced: Mapping[str, str] = field(default_factory=dict)
    by_user: by_user.Applied | None = None
    steps: Sequence[str] = ()
    outputs_before: Outputs = field(default_factory=dict)
    """For the example. Empty if no step was needed, or if the model ran only after them."""
    has_disabled_adapters: bool = False

    def check(self, after: Outputs, tolerance: Tolerance) -> None:
        """Raises if the steps have changed the example's outputs."""
        average = AverageTolerance(_ROUNDING * tolerance.precision)
        for path in self.outputs_before.keys() & after.keys():
            if (difference := average.compare(self.outputs_before[path], after[path])).passes:
                continue
            cure = "Drop merge_lora." if steps.MERGING in self.steps else ""
            if cure and self.has_disabled_adapters:
                cure = "Merging applies its disabled adapters. Enable them, or drop merge_lora."
            raise Refusal(
                "preparation_changed",
                f"The model computes something else after {' and '.join(self.steps)}: the output "
                f"{path or 'output'!r} {difference.detail}. {cure}".strip(),
            )


@dataclass(frozen=True)
class Preparation:
    model: nn.Module
    called: Sequence[Prepared]
    """Those that have calls of their own."""
    configs: configs.Configs
    were_bfloat16: Collection[Tensor]
    uncalled: Sequence[Prepared] = ()


def prepare(request: Request) -> Preparation:
    """The model as it was trained, made to run here. It is changed in place."""
    model, requests = inner_module(request.model).eval(), request.split()
    has_parts = bool(request.options.parts)
    given = ((each, calls.of(each)) for each in requests)
    called = [
        Prepared(each, _before_users_prepare(model, each), found)
        for each, found in given
        if found or _generates(each) or not has_parts
    ]
    replaced = replace_kernels(model)
    # The user's own code, and a format that saves PyTorch's tensors, need them as plain ones.
    is_ours = request.inputs.prepare is None and all(map(IN_ONNX.fullmatch, _graphs(request)))
    narrow = {t for t in tensors.named_tensors(model).values() if t.dtype == torch.bfloat16}
    called = _in_float32(model, called, on_demand=is_ours and tensors.is_large(model))
    hooks.install(model, request.trainer.global_hooks, lambda: list(map(_example_outputs, called)))

    if request.inputs.prepare is not None:
        dtypes = {tensor.dtype for tensor in tensors.named_tensors(model).values()}
        tolerance = Tolerance(max((PRECISION.get(dtype, 0) for dtype in dtypes), default=0))
        earlier = [
            by_user.Earlier(Comparison(each.method, tolerance, bool(replaced)), each.calls)
            for each in called
        ]
        model = by_user.apply(request.inputs.prepare, model)
        called = list(map(_after_users_prepare, _in(model, called), earlier))
        called = _in_float32(model, called, on_demand=False)
    called = [replace(_with_final_calls(each), replaced=replaced) for each in called]
    return Preparation(model, called, configs.of(model, requests[1:]), narrow)


def with_steps(request: Request, preparation: Preparation) -> Preparation:
    """With the further changes that a graph needs."""
    model, called, graphs = preparation.model, preparation.called, _graphs(request)
    merges = request.options.merge_lora or (GENERATE in graphs and generation.has_lora(model))
    needed = steps.needed(model, merge_lora=merges and bool(graphs))
    disabled = any(vars(module).get("_disable_adapters") is True for module in model.modules())
    noted: Any = {"steps": list(needed), "has_disabled_adapters": disabled}
    called = [replace(each, **noted) for each in called]
    for index, each in enumerate(called if needed else ()):
        with suppress(Exception):  # If the prepared model fails too, that is reported.
            called[index] = replace(each, outputs_before=_example_outputs(each))
    names, first = {each.request.part for each in called}, called[0]
    others = (
        replace(first, request=each, calls=())
        for each in request.split()[1:]
        if each.part not in names
    )
    uncalled = _in(model, list(others))
    for step in needed.values():
        model = step(model)
    # Once a wrapper is gone, the path of a module inside it may mean another.
    kept = set(model.modules())
    called, uncalled = (
        [each if each.method.model in kept else _in(model, [each])[0] for each in group]
        for group in (called, uncalled)
    )
    return replace(preparation, model=model, called=called, uncalled=uncalled)


def _graphs(request: Request) -> set[str]:
    converted = (request.options.parts or {"": request.options}).values()
    return {name for each in converted for name in each.formats or ["onnx"]} - CHECKPOINTS


def _before_users_prepare(model: nn.Module, request: Request) -> Method:
    with suppress(Refusal) if request.inputs.prepare else nullcontext():
        return Method.at(model, request.options.method)
    return Method(model, request.options.method)  # `prepare` may supply it.


def _generates(request: Request) -> bool:
    return GENERATE in (request.options.formats or ()) and not request.options.parts


def _example_outputs(prepared: Prepared) -> Outputs:
    return prepared.method.outputs(prepared.calls[0].arguments)


def _in(model: nn.Module, called: Sequence[Prepared]) -> list[Prepared]:
    """With the methods of a model that has taken the place of theirs."""
    return [
        replace(
            each, method=Method.at(model, each.request.options.method, upcast=each.method.upcast)
        )
        for each in called
    ]


def _after_users_prepare(prepared: Prepared, earlier: by_user.Earlier) -> Prepared:
    applied = earlier.compared_with(prepared.method)
    if applied.before is not None:
        prepared = replace(prepared, calls=[call.inputs_only() for call in prepared.calls])
    return replace(prepared, by_user=applied)


def _with_final_calls(prepared: Prepared) -> Prepared:
    method, found, options = prepared.method, prepared.calls, prepared.request.options
    with in_part(prepared.request.part):
        if _generates(prepared.request):
            generation.check(method.model)
        if not found and needs_no_example(options.formats):
            generation.check_without_example(method.model, options.formats or ())
            made_up = map_tensors(prompts.made_up_call(method.model), tensors.widened)
            found = [Call(EXAMPLE, RecordedCall(((), made_up)), True)]
        if not found:
            raise Refusal(
                "bad_inputs", "The example holds no tensor. Pass the model's real inputs."
            )
        whole = without_labels(found, method)
    recorded = [call for call in whole if not call.is_written]
    return replace(prepared, calls=shortened(whole, method, options), whole_calls=recorded)


def _in_float32(model: nn.Module, called: Sequence[Prepared], *, on_demand: bool) -> list[Prepared]:
    """This comes before merging, since it is exact, and bfloat16 would round an update away."""
    given = (tensor for each in called for call in each.calls for tensor in call.recorded.tensors)
    if not tensors.has_bfloat16((*tensors.named_tensors(model).values(), *given)):
        return list(called)
    tensors.upcast(model, called[0].request.scratch, on_demand=on_demand)
    log("bfloat16 was upcast: the artifacts take, compute in and return float32.")

    def widened(call: Call) -> Call:
        arguments = map_tensors(call.arguments, tensors.widened)
        return replace(call, recorded=replace(call.recorded, call=arguments))

    return [
        replace(
            each, method=replace(each.method, upcast=True), calls=list(map(widened, each.calls))
        )
        for each in called
    ]
