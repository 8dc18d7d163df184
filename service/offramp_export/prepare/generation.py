"""Refuses a model of which `onnx-generate` could deliver only a part."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from offramp.snapshot.options import GENERATE
from offramp.snapshot.prompts import pretrained
from offramp.snapshot.signatures import signature_of
from offramp_export.refusal import Refusal, some

_MEDIA = ("pixel_values", "image", "video", "audio", "input_features", "input_values")


def check(model: nn.Module, formats: Collection[str], *, has_example: bool) -> None:
    found = pretrained(model)
    if found is None or not found.can_generate():
        raise Refusal(
            "bad_options",
            f"{GENERATE} needs a Transformers model with a head for generation, such as "
            f"LlamaForCausalLM, and this is a {type(found or model).__name__}. If it holds one, "
            "submit that.",
        )
    main = found.main_input_name
    parameters = [*signature_of(found.forward).parameters, main]
    media = [name for name in parameters if any(word in name for word in _MEDIA)]
    if media and (main, set(media)) != ("input_features", {main}):
        raise Refusal(
            "bad_options",
            f"{type(found).__name__} takes {some(sorted(set(media)))}, and {GENERATE} would give a "
            "folder that takes no images or sound. Ask for 'onnx', with an example that has them.",
        )
    if main not in ("input_ids", "input_features"):
        raise Refusal("bad_options", f"{GENERATE} cannot take {main!r} as input.")
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning:
            raise Refusal(
                "bad_options",
                f"The model is tuned with {config.peft_type.value.lower().replace('_', ' ')}, and "
                f"{GENERATE} would give the base model without its learned prompt. Ask for 'onnx'.",
            )
    others = [name for name in formats if name not in (GENERATE, "onnx-fp16", "onnx-int8")]
    if others and not has_example:
        raise Refusal("bad_inputs", f"The format {others[0]!r} needs an example input.")


def has_lora(model: nn.Module) -> bool:
    return any("lora_A" in module._modules for module in model.modules())
