"""`genai_config.json`, which tells onnxruntime-genai how to drive a decoder."""

from __future__ import annotations

from typing import Any

from offramp_export.formats.generate.steps import Decoder
from offramp_export.formats.generate.trials import longest

_SEARCH = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_USUAL_CONTEXT = 2048


def for_genai(decoder: Decoder) -> dict[str, Any] | None:
    """None if the layers' caches differ in shape, which it cannot express."""
    cache, model = decoder.inputs[3:], decoder.model
    if len({spec.shape for spec in cache}) > 1:
        return None
    config, settings = model.config.get_text_config(decoder=True), model.generation_config
    _, heads, _, head_size = cache[0].shape
    vocabulary, context = decoder.outputs[0].shape[2], longest(model) or _USUAL_CONTEXT

    def token(name: str, otherwise: Any) -> Any:
        found = (getattr(holder, f"{name}_token_id", None) for holder in (settings, config))
        return next((each for each in found if each is not None), otherwise)

    end = token("eos", 0)
    return {
        "model": {
            "type": "decoder",
            "vocab_size": vocabulary,
            "context_length": context,
            "bos_token_id": token("bos", 0),
            "eos_token_id": end,
            "pad_token_id": token("pad", end[0] if isinstance(end, list) else end),
            "decoder": {
                "filename": f"onnx/{decoder.stem}.onnx",
                "session_options": {"provider_options": []},
                "head_size": head_size,
                "hidden_size": config.hidden_size,
                "num_attention_heads": config.num_attention_heads,
                "num_key_value_heads": heads,
                "num_hidden_layers": len(cache) // 2,
                "inputs": {spec.name: spec.name for spec in decoder.inputs[:3]}
                | {f"past_{k}_names": f"past_key_values.%d.{k}" for k in ("key", "value")},
                "outputs": {"logits": "logits"}
                | {f"present_{k}_names": f"present.%d.{k}" for k in ("key", "value")},
            },
        },
        "search": {"max_length": context, "past_present_share_buffer": False}
        | {name: value for name in _SEARCH if (value := getattr(settings, name, None)) is not None},
    }
