"""The small files that lie beside a model's weights on the Hugging Face Hub."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

COMPANION = re.compile(
    r"(tokenizer|vocab|added_tokens|special_tokens_map|normalizer|chat_template)\.(json|txt|jinja)"
    r"|(tokenizer|generation|(video_)?(pre)?processor)_config\.json|merges\.txt"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.model|additional_chat_templates/[^/]+\.jinja"
)
"""The names of a tokenizer's and a processor's files, and of the settings for generation."""
_MOVED = re.compile(
    rb'"sentence_transformers\.(?:base|sentence_transformer)\.modules\.\w+\.'
    rb'(Transformer|Pooling|Normalize|Dense|Dropout|LayerNorm)"'
)


def has_tokenizer(names: Collection[str]) -> bool:
    return "tokenizer_config.json" in names or "tokenizer.json" in names


def for_other_readers(contents: dict[str, bytes]) -> dict[str, bytes]:
    """New versions have moved some things from where transformers.js and optimum-onnx look."""
    changed = {}
    if modules := contents.get("modules.json"):  # Every version knows the first names.
        renamed = _MOVED.sub(rb'"sentence_transformers.models.\1"', modules)
        changed["modules.json"] = json.loads(renamed)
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
