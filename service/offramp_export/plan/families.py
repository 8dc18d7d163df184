"""What becomes files: the parts that the user named, or those that the model's calls show.

A family is told by what a call does, and never by an architecture's name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch.nn.functional import normalize

from offramp.snapshot import prompts
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import AUTO, GENERATE, Options
from offramp_export.model.flat import Method
from offramp_export.plan import inside
from offramp_export.plan.part import Part
from offramp_export.prepare.preparation import IN_ONNX, Preparation, Prepared
from offramp_export.request import Request

_TOWERS = {"text": "text_model", "image": "vision_model"}


def named(prepared: Prepared) -> Prepared:
    """A model of sentence-transformers gets the names under which that library runs a file."""
    request, model = prepared.request, prepared.method.model
    options = request.options
    is_free = _is_left_to_us(request) and not (options.outputs or options.output_names)
    is_free &= isinstance(options.dynamic_axes, str) or not options.dynamic_axes
    if not (is_free and prompts.sentence_encoder(model) and (outputs := _of_encoder(prepared))):
        return prepared
    options = structs.replace(
        options,
        input_names={"input": ""} | options.input_names,
        outputs=tuple(outputs),
        output_names=tuple(outputs.values()),
        hub_name="onnx/model",
    )
    return replace(prepared, request=replace(request, options=options))


def _of_encoder(prepared: Prepared) -> dict[str, str]:
    """Names for the encoder's output and the model's. Empty if a module changes the first."""
    first, early = prepared.method.model[0], {}  # type: ignore[index]
    key = getattr(first, "module_output_name", "token_embeddings")
    name = getattr(first, "modality_config", {}).get("text", {}).get("method_output_name")
    with (
        suppress(Exception),  # The example's own run will report that.
        first.register_forward_hook(lambda _, __, result: early.update({key: result[key].clone()})),
    ):
        outputs = prepared.method.outputs(prepared.calls[0].arguments)
        if torch.equal(outputs[key], early[key]):
            last = {each: each for each in ("sentence_embedding", "scores") if each in outputs}
            return {key: ""} | last | {key: name if isinstance(name, str) else "last_hidden_state"}
    return {}


def parts(request: Request, preparation: Preparation, called: Sequence[Part]) -> list[Part]:
    """Those that must become files, in the user's order."""
    found = {part.name: part for part in called}
    for each in preparation.uncalled:
        found[each.request.part] = inside.part(each.request, each.method, found[""])
    return [found[name] for name in request.options.parts or [""]]


def towers(whole: Part) -> Iterator[Part]:
    """The two encoders of a model that compares texts with pictures, as CLIP does."""
    request, model = whole.request, prompts.pretrained(whole.prepared.method.model)
    formats = tuple(filter(IN_ONNX.fullmatch, request.options.formats or ["onnx"]))
    if not (_is_left_to_us(request) and model and formats) or GENERATE in formats:
        return
    found = {side: _tower(side, model, whole) for side in _TOWERS}
    for side, (path, method) in (
        (s, each) for s, each in found.items() if each and all(found.values())
    ):
        is_projected = any(name.endswith("_projection") for name in model._modules)
        options = structs.replace(
            Options(formats, AUTO, path),
            **{
                name: getattr(request.options, name)
                for name in ("opset", "atol", "rtol", "accept_branches")
            },
            outputs=("pooler_output",),
            output_names=(f"{side}_embeds" if is_projected else "pooler_output",),
            hub_name=f"onnx/{_TOWERS[side]}",
        )
        own = replace(request.for_part(_TOWERS[side], options), inputs=Inputs())
        yield inside.part(own, method, whole)


def _tower(side: str, model: Any, whole: Part) -> tuple[str, Method] | None:
    """The method whose pooled output, once it is normalized, is what the whole model returns."""
    if (embeddings := whole.first.outputs.get(f"{side}_embeds")) is None:
        return None
    for path in (f"get_{side}_features", _TOWERS[side]):
        with suppress(Exception):
            method = Method.at(model, path, upcast=whole.prepared.method.upcast)
            pooled = method.outputs(inside.calls_to(method, whole)[0].arguments)["pooler_output"]
            if torch.allclose(normalize(pooled, dim=-1), embeddings, atol=1e-3):
                return path, method
    return None


def _is_left_to_us(request: Request) -> bool:
    return (
        not request.part and request.options.parts is None and request.options.method == "forward"
    )
