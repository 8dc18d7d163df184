"""Runs a folder's graphs from step to step, as a server would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from offramp.snapshot import prompts
from offramp_export.model.signature import TensorSpec
from offramp_export.reference.artifact import Runner

BATCH, LENGTH, PAST = "batch_size", "sequence_length", "past_sequence_length"
TOTAL, SOURCE = "total_sequence_length", "encoder_sequence_length"
PAST_SOURCE = "past_encoder_sequence_length"
IMAGES, PATCHES, GRID = "num_images", "num_patches", "image_grid_thw"
FEATURES, MERGER = "num_image_tokens", "embedding"
PICTURES = ("pixel_values", "pixel_attention_mask", GRID)
CALL_INPUTS = (
    "input_ids",
    "input_features",
    "attention_mask",
    "position_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
    *PICTURES,
)
"""The arguments of a Transformers model that `logits_of_call` takes."""


class Step(Protocol):
    stem: str
    model: Any
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


@dataclass(frozen=True)
class Graphs:
    steps: Sequence[Step]
    runners: Sequence[Runner]

    @property
    def model(self) -> Any:
        return self.steps[-1].model

    def run(self, index: int, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        step = self.steps[index]
        inputs = (given[spec.name].to(spec.dtype).contiguous() for spec in step.inputs)
        outputs = self.runners[index](tuple(inputs))
        return dict(zip((spec.name for spec in step.outputs), outputs, strict=True))


class Decoding:
    """One batch of sequences. `state` holds what the next step takes besides its tokens."""

    def __init__(
        self, graphs: Graphs, batch: int, source: Mapping[str, Tensor], past: int = 0
    ) -> None:
        """`source` is for the encoder, or else the pictures that the first tokens refer to.

        A `past` of that many positions holds zeros, which is good only for timing.
        """
        self._graphs, self._pictures = graphs, dict(source)
        self._shape = {spec.name: spec.shape for spec in graphs.steps[-1].inputs}
        empty = {BATCH: batch, PAST: past, PAST_SOURCE: 0}
        self.state = {
            spec.name: torch.zeros(spec.shape_at(empty), dtype=spec.dtype)
            for spec in graphs.steps[-1].inputs
            if spec.name.startswith("past_")
        }
        self.state["attention_mask"] = torch.ones(batch, past, dtype=torch.int64)
        if "encoder_hidden_states" in self._shape:
            self.state["encoder_hidden_states"] = graphs.run(0, source)["last_hidden_state"]
            self.state |= {f"encoder_{name}": tensor for name, tensor in source.items()}

    def feed(self, ids: Tensor, mask: Tensor | None = None, places: Tensor | None = None) -> Tensor:
        """The logits for these next tokens."""
        mask = torch.ones_like(ids) if mask is None else mask
        whole = self.state["attention_mask"] = torch.cat([self.state["attention_mask"], mask], 1)
        places = positions(whole)[:, -ids.shape[1] :] if places is None else places
        sections = self._shape.get("position_ids", ())[:-2]
        given = {"input_ids": ids, "position_ids": places.expand(*sections, *ids.shape)}  # type: ignore[arg-type]
        if "inputs_embeds" in self._shape:
            given["inputs_embeds"] = self._embedded(ids)
        outputs = self._graphs.run(-1, self.state | given)
        logits = outputs.pop("logits")
        for name, tensor in outputs.items():
            self.state[name.replace("present.", "past_key_values.").replace("present", "past")] = (
                tensor
            )
        return logits

    def _embedded(self, ids: Tensor) -> Tensor:
        graphs, pictures, self._pictures = self._graphs, self._pictures, {}
        embeddings = graphs.run(0, {"input_ids": ids})["inputs_embeds"]
        features = embeddings[0, :0]
        if pictures:
            named = pictures | {"grid_thw": pictures.get(GRID, ids)}
            features = graphs.run(1, named)["image_features"]
            embeddings[ids == graphs.model.config.image_token_id] = features
        if graphs.steps[2].stem == MERGER:
            merged = graphs.run(2, {"input_ids": ids, "image_features": features})
            if not merged["inputs_embeds"].equal(embeddings):
                raise ValueError(f"{MERGER}.onnx gives other embeddings than embed_tokens.onnx")
        return embeddings


def logits_of_call(graphs: Graphs, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """What the model's `forward` gives for these arguments, and which positions are no padding."""
    side = "decoder_" if graphs.model.config.is_encoder_decoder else ""
    ids = given[f"{side}input_ids"].long()
    mask = given.get(f"{side}attention_mask", torch.ones_like(ids)).long()
    source = {name: given[name] for name in ("input_features", *PICTURES) if name in given}
    if side and not source:
        text = given["input_ids"]
        source = {
            "input_ids": text,
            "attention_mask": given.get("attention_mask", torch.ones_like(text)),
        }
    if (pixels := source.get("pixel_values")) is not None and pixels.dim() == 5:
        source.setdefault("pixel_attention_mask", torch.ones_like(pixels[:, :, 0]))
    # Unlike generation, a plain call counts the padding among the positions.
    places = given.get("position_ids", torch.arange(ids.shape[1]))
    if GRID in given and "position_ids" not in given:
        places = grid_positions(graphs.model, ids, mask, given[GRID])
    return Decoding(graphs, len(ids), source).feed(ids, mask, places), mask.bool()


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


def has_grid_positions(model: Any) -> bool:
    """Whether a token has three: in time, and down and across a picture."""
    return hasattr(model.base_model, "get_rope_index")


def grid_positions(model: Any, ids: Tensor, mask: Tensor, grid: Tensor) -> Tensor:
    """Each runtime has its own code for this."""
    if not has_grid_positions(model):
        return positions(mask)
    types = prompts.token_types(model, ids)
    found = model.base_model.get_rope_index(ids, **types, image_grid_thw=grid, attention_mask=mask)
    places: Tensor = found[0]
    return places
