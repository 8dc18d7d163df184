"""Refuses a model of which `onnx-generate` could deliver only a part."""

from __future__ import annotations

from collections.abc import Collection

from torch import nn

from offramp.snapshot.options import CHECKPOINTS, GENERATE
from offramp.snapshot.prompts import image_token, pretrained
from offramp.snapshot.signatures import signature_of
from offramp_export.refusal import Refusal, some

_SOUND = ("audio", "input_features", "input_values")
_MEDIA = ("pixel_values", "image", "video", *_SOUND)


def check(model: nn.Module) -> None:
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
    is_read = set(media) <= {main} or (image_token(found) is not None and not _sounds(media))
    if not is_read:
        raise Refusal(
            "bad_options",
            f"{type(found).__name__} takes {some(sorted(set(media)))}, and {GENERATE} would give a "
            "folder that does not. Ask for 'onnx', with an example that has them.",
        )
    if main not in ("input_ids", "input_features", "pixel_values"):
        raise Refusal("bad_options", f"{GENERATE} cannot take {main!r} as input.")


def check_without_example(model: nn.Module, formats: Collection[str]) -> None:
    variants = ["onnx-fp16", "onnx-int8", "onnx-int4"] if GENERATE in formats else []
    free = {*CHECKPOINTS, GENERATE, *variants}
    if others := [name for name in formats if name not in free]:
        raise Refusal("bad_inputs", f"The format {others[0]!r} needs an example input.")
    if not ((found := pretrained(model)) and found.can_generate()):
        message = f"A {type(found or model).__name__} does not generate, so it needs an example."
        raise Refusal("bad_inputs", message)


def _sounds(names: Collection[str]) -> bool:
    return any(word in name for name in names for word in _SOUND)


def has_lora(model: nn.Module) -> bool:
    return any("lora_A" in module._modules for module in model.modules())
