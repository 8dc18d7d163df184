"""Made-up inputs for the models of Transformers that need no example."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from offramp.snapshot.signatures import signature_of

_FIRST_ORDINARY_TOKEN = 3
_MARK = re.compile(r"(image|video|vision|[be]oi)\w*_token_(id|index)")


def pretrained(model: nn.Module) -> Any:
    """The Transformers model that it is, inside any PEFT model, or else None."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    return inner if isinstance(inner, base) else None


def tokens(model: Any, batch: int, length: int, seed: int = 0) -> Tensor:
    size = min(model.get_output_embeddings().weight.shape[0], 10_000)
    chance = torch.Generator().manual_seed(seed)
    least = min(_FIRST_ORDINARY_TOKEN, size - 1)
    return without_marks(model, torch.randint(least, size, (batch, length), generator=chance))


def without_marks(model: Any, ids: Tensor) -> Tensor:
    """With an ordinary token for each that announces a picture or stands for one."""
    marks = [each for name, each in vars(model.config).items() if _MARK.fullmatch(name) and each]
    return ids.masked_fill(torch.isin(ids, torch.tensor(marks, dtype=ids.dtype)), 0)


def source(model: Any, batch: int, length: int) -> dict[str, Tensor]:
    """Inputs for an encoder. The last of several rows of text is padded."""
    if model.main_input_name == "input_features":
        config, chance = model.config, torch.Generator().manual_seed(length)
        shape = batch, config.num_mel_bins, 2 * config.max_source_positions
        return {"input_features": torch.randn(shape, generator=chance).to(model.dtype) / 2}
    if model.main_input_name == "pixel_values":
        return {"pixel_values": _noise(model, batch, *_picture_shape(model.config.encoder))}
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = int(batch == 1)
    return {"input_ids": tokens(model, batch, length, seed=1), "attention_mask": mask}


def image_token(model: Any) -> int | None:
    """The token that a decoder takes a picture's features in place of, if it does."""
    takes = hasattr(model, "get_image_features") or hasattr(model.base_model, "get_image_features")
    is_decoder = takes and not model.config.is_encoder_decoder
    return getattr(model.config, "image_token_id", None) if is_decoder else None


def image_features(model: Any, pictures: Mapping[str, Tensor]) -> Tensor:
    """A row for each image token."""
    owner = model if hasattr(model, "get_image_features") else model.base_model
    found = owner.get_image_features(**pictures)
    found = getattr(found, "pooler_output", found)
    pieces = [found] if isinstance(found, Tensor) else found
    return torch.cat([each.reshape(-1, each.shape[-1]) for each in pieces])


def pictures(model: Any, count: int, first: int = 0) -> dict[str, Tensor]:
    """As a processor gives them for one row. Where their sizes are free, each has another."""
    config, names = model.config.vision_config, signature_of(type(model).forward).parameters
    if "image_grid_thw" in names:
        sides = [[1, 2 + 3 * number, 7 - number % 3] for number in range(first, first + count)]
        grid = torch.tensor(sides) * torch.tensor([1, *[config.spatial_merge_size] * 2])
        width = 3 * config.temporal_patch_size * config.patch_size**2
        return {
            "pixel_values": _noise(model, int(grid.prod(1).sum()), width),
            "image_grid_thw": grid,
        }
    pixels = _noise(model, count, *_picture_shape(config))
    if "pixel_attention_mask" not in names:
        return {"pixel_values": pixels}
    mask = torch.ones_like(pixels[:, 0], dtype=torch.bool)
    mask[1:, mask.shape[1] // 2 :] = False
    return {"pixel_values": pixels[None], "pixel_attention_mask": mask[None]}


def with_pictures(model: Any, counts: Sequence[int], first: int = 0) -> dict[str, Tensor]:
    """A call whose rows have that many pictures each, and are padded on the left."""
    given, token = pictures(model, sum(counts), first), model.config.image_token_id
    device = model.get_input_embeddings().weight.device
    rows, number = [], first
    for row, count in enumerate(counts):
        pieces = [tokens(model, 1, 2 + row, seed=row)[0]]
        for _ in range(count):
            one = {name: each.to(device) for name, each in pictures(model, 1, number).items()}
            pieces += [torch.full([len(image_features(model, one))], token), tokens(model, 1, 3)[0]]
            number += 1
        rows.append(torch.cat(pieces))
    width = max(map(len, rows))
    ids = torch.stack([pad(row, (width - len(row), 0), value=-1) for row in rows])
    call = {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}
    return call | given | token_types(model, ids)


def token_types(model: Any, ids: Tensor) -> dict[str, Tensor]:
    """The arguments by which a processor tells a picture's tokens from the text's."""
    names = {"token_type_ids", "mm_token_type_ids"} & signature_of(
        type(model).forward
    ).parameters.keys()
    return dict.fromkeys(sorted(names), (ids == model.config.image_token_id).long())


def made_up_call(model: Any) -> dict[str, Tensor]:
    found = pretrained(model)
    if found.config.is_encoder_decoder:
        return source(found, 1, 5) | {"decoder_input_ids": tokens(found, 1, 4)}
    if image_token(found) is not None:
        return with_pictures(found, [1])
    return {"input_ids": tokens(found, 2, 5)}


def _picture_shape(config: Any) -> tuple[int, ...]:
    size = config.image_size
    return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)


def _noise(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(model.dtype)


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
    chance, words = torch.Generator().manual_seed(0), text.get("vocab_size", 50)
    length = min(text.get("max_position_embeddings") or 7, 7)
    ids = torch.randint(_FIRST_ORDINARY_TOKEN, words - 1, (3, length), generator=chance)
    # It may pool at the end token, which is the last of its words unless the config has another.
    ends, end = torch.tensor([[length - 1], [length - 2], [length // 2]]), text.get("eos_token_id")
    last = end if isinstance(end, int) and _FIRST_ORDINARY_TOKEN <= end < words else words - 1
    call = {"input_ids": ids.masked_fill(torch.arange(length) >= ends, last)}
    if not names or "attention_mask" in names:
        call["attention_mask"] = (torch.arange(length) <= ends).long()
    return call | {"pixel_values": torch.randn(2, 3, side, side, generator=chance)}
