"""Made-up inputs for a Transformers model that generates, which needs no example."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_FIRST_ORDINARY_TOKEN = 3


def pretrained(model: nn.Module) -> Any:
    """The Transformers model that it is, inside any PEFT model, or else None."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    return inner if isinstance(inner, base) else None


def tokens(model: Any, batch: int, length: int, seed: int = 0) -> Tensor:
    size = min(model.get_output_embeddings().weight.shape[0], 10_000)
    chance = torch.Generator().manual_seed(seed)
    return torch.randint(
        min(_FIRST_ORDINARY_TOKEN, size - 1), size, (batch, length), generator=chance
    )


def source(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """Inputs for an encoder. The last of several rows of text is padded."""
    if model.main_input_name == "input_features":
        config, chance = model.config, torch.Generator().manual_seed(length)
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": torch.randn(shape, generator=chance).to(model.dtype) / 2}
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = int(batch == 1)
    return {"input_ids": tokens(model, batch, length, seed=1), "attention_mask": mask}


def made_up_call(model: nn.Module) -> dict[str, Tensor]:
    found = pretrained(model)
    if found.config.is_encoder_decoder:
        return source(found, 1, 5) | {"decoder_input_ids": tokens(found, 1, 4)}
    return {"input_ids": tokens(found, 2, 5)}


def made_up_call_if_any(model: nn.Module) -> dict[str, Tensor] | None:
    found = pretrained(model)
    return made_up_call(model) if found and found.can_generate() else None


def is_sentence_model(model: nn.Module) -> bool:
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    return "sentence_transformers" in packages and isinstance(model, nn.Sequential)


def sentence_encoder(model: Any) -> Any:
    """The Transformers model with which one of sentence-transformers begins, or else None."""
    inner = model[0].children() if is_sentence_model(model) else ()
    return next(filter(None, map(pretrained, inner)), None)


def texts_and_pictures(
    config: Mapping[str, Any], names: Collection[str] | None
) -> dict[str, Tensor] | None:
    """For a model with a tower for each, as CLIP. `names` are those that its tokenizer gives."""
    text, vision = (config.get(f"{side}_config") or {} for side in ("text", "vision"))
    if not (text and vision and isinstance(side := vision.get("image_size", 224), int)):
        return None
    chance = torch.Generator().manual_seed(0)
    length = min(text.get("max_position_embeddings") or 7, 7)
    ids = torch.randint(
        _FIRST_ORDINARY_TOKEN, text.get("vocab_size", 50), (3, length), generator=chance
    )
    masks = (
        {"attention_mask": torch.ones_like(ids)} if not names or "attention_mask" in names else {}
    )
    return {
        "input_ids": ids,
        **masks,
        "pixel_values": torch.randn(2, 3, side, side, generator=chance),
    }
