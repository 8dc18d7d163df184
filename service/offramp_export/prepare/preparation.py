"""Prepares a model for export, once. All later stages see the model as this leaves it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from offramp.snapshot import prompts
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.nesting import map_tensors
from offramp.snapshot.options import GENERATE
from offramp.snapshot.weights.wrappers import inner_module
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
from offramp_export.refusal import Refusal
from offramp_export.request import Request

IN_ONNX = re.compile(r"onnx(-generate)?(-fp16|-int8)?")
_ROUNDING = 5
"""Merging changes the order of sums in every layer: the precision times this is allowed, as RMS."""


@dataclass(frozen=True)
class Prepared:
    method: Method
    calls: Sequence[Call]
    """Without labels, and cut to size. The example comes first."""
    whole_calls: Sequence[Call]
    """The recorded ones, before they were cut."""
    replaced: Mapping[str, str]
    by_user: by_user.Applied | None
    configs: configs.Configs
    steps: Sequence[str]
    outputs_before: Outputs
    """For the example. Empty if no step was needed, or if the model ran only after them."""
    has_disabled_adapters: bool
    accept_reduced: Callable[..., Any] | None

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


def prepare(request: Request, calls: Sequence[Call], formats: Collection[str]) -> Prepared:
    """The request's model is changed in place."""
    options, model = request.options, inner_module(request.model).eval()
    replaced = replace_kernels(model)
    # The user's own code, and a format that saves PyTorch's tensors, need them as plain ones.
    is_ours = request.inputs.prepare is None and all(map(IN_ONNX.fullmatch, formats))
    on_demand = is_ours and tensors.is_large(model)
    method, calls = _in_float32(Method(model, options.method), calls, request, on_demand=on_demand)
    hooks.install(model, request.trainer.global_hooks, lambda: method.outputs(calls[0].arguments))

    applied = None
    if request.inputs.prepare is not None:
        dtypes = {tensor.dtype for tensor in tensors.named_tensors(model).values()}
        precision = max((PRECISION.get(dtype, 0) for dtype in dtypes), default=0)
        comparison = Comparison(method, Tolerance(precision), bool(replaced))
        applied = by_user.apply(request.inputs.prepare, comparison, calls)
        if applied.before is not None:
            calls = [call.inputs_only() for call in calls]
        method, calls = _in_float32(applied.method, calls, request, on_demand=False)
    model = inner_module(method.model)

    if GENERATE in formats:
        generation.check(model, formats, has_example=bool(calls))
        calls = calls or [Call(EXAMPLE, RecordedCall(((), prompts.made_up_call(model))), True)]
    if not calls:
        raise Refusal("bad_inputs", "The example holds no tensor. Pass the model's real inputs.")
    whole = without_labels(calls, method)
    calls = shortened(whole, method, options)

    brought = configs.of(model)  # Before the steps, which turn the cache off.
    merges = options.merge_lora or (GENERATE in formats and generation.has_lora(model))
    needed, before = steps.needed(model, merge_lora=merges), {}
    if needed:
        with suppress(Exception):  # If the prepared model fails too, that is reported.
            before = method.outputs(calls[0].arguments)
    disabled = any(vars(module).get("_disable_adapters") is True for module in model.modules())
    for step in needed.values():
        model = step(model)
    return Prepared(
        replace(method, model=model),
        calls,
        [call for call in whole if not call.is_written],
        replaced,
        applied,
        brought,
        list(needed),
        before,
        disabled,
        request.inputs.accept_reduced,
    )


def _in_float32(
    method: Method, calls: Sequence[Call], request: Request, *, on_demand: bool
) -> tuple[Method, Sequence[Call]]:
    """This comes before merging, since it is exact, and bfloat16 would round an update away."""
    given = (tensor for call in calls for tensor in call.recorded.tensors)
    if not tensors.has_bfloat16((*tensors.named_tensors(method.model).values(), *given)):
        return method, calls
    tensors.upcast(method.model, request.scratch, on_demand=on_demand)
    log("bfloat16 was upcast: the artifacts take, compute in and return float32.")
    widened = (map_tensors(call.arguments, tensors.widened) for call in calls)
    return replace(method, upcast=True), [
        replace(call, recorded=replace(call.recorded, call=arguments))
        for call, arguments in zip(calls, widened, strict=True)
    ]
