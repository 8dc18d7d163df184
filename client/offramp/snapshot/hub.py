"""The small files that lie beside a model's weights on the Hugging Face Hub."""

from __future__ import annotations

import json


def for_other_readers(contents: dict[str, bytes]) -> dict[str, bytes]:
    """Transformers 5 has moved three things from where transformers.js and optimum-onnx look."""
    changed = {}
    if (name := "tokenizer_config.json") in contents:
        changed[name] = config = json.loads(contents[name])
        if template := contents.get("chat_template.jinja"):
            config["chat_template"] = template.decode()
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
    processor = json.loads(contents.get("processor_config.json", "{}"))
    if "feature_extractor" in processor and "preprocessor_config.json" not in contents:
        named = {"processor_class": processor.get("processor_class")}
        changed["preprocessor_config.json"] = named | processor["feature_extractor"]
    return contents | {name: json.dumps(each, indent=2).encode() for name, each in changed.items()}
