"""Runs a folder's graphs from step to step, as a server would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from offramp_export.model.signature import TensorSpec
from offramp_export.reference.artifact import Runner

BATCH, LENGTH, PAST = "batch_size", "sequence_length", "past_sequence_length"
TOTAL, SOURCE = "total_sequence_length", "encoder_sequence_length"
PAST_SOURCE = "past_encoder_sequence_length"
CALL_INPUTS = (
    "input_ids",
    "input_features",
    "attention_mask",
    "position_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
)
"""The arguments of a Transformers model that `logits_of_call` takes."""


class Step(Protocol):
    model: Any
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]


@dataclass(frozen=True)
class Graphs:
    steps: Sequence[Step]
    runners: Sequence[Runner]

    def run(self, index: int, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        step = self.steps[index]
        outputs = self.runners[index](tuple(given[spec.name].contiguous() for spec in step.inputs))
        return dict(zip((spec.name for spec in step.outputs), outputs, strict=True))


class Decoding:
    """One batch of sequences. `state` holds what the next step takes besides its tokens."""

    def __init__(self, graphs: Graphs, batch: int, source: Mapping[str, Tensor]) -> None:
        self._graphs = graphs
        empty = {BATCH: batch, PAST: 0, PAST_SOURCE: 0}
        self.state = {
            spec.name: torch.zeros(spec.shape_at(empty), dtype=spec.dtype)
            for spec in graphs.steps[-1].inputs
            if spec.name.startswith("past_")
        }
        self.state["attention_mask"] = torch.ones(batch, 0, dtype=torch.int64)
        if source:
            self.state["encoder_hidden_states"] = graphs.run(0, source)["last_hidden_state"]
            self.state |= {f"encoder_{name}": tensor for name, tensor in source.items()}

    def feed(self, ids: Tensor, mask: Tensor | None = None, places: Tensor | None = None) -> Tensor:
        """The logits for these next tokens."""
        mask = torch.ones_like(ids) if mask is None else mask
        whole = self.state["attention_mask"] = torch.cat([self.state["attention_mask"], mask], 1)
        places = positions(whole)[:, -ids.shape[1] :] if places is None else places.expand_as(ids)
        given = {"input_ids": ids, "position_ids": places}
        outputs = self._graphs.run(-1, self.state | given)
        logits = outputs.pop("logits")
        self.state |= {name.replace("present", "past_key_values"): t for name, t in outputs.items()}
        return logits


def logits_of_call(graphs: Graphs, given: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """What the model's `forward` gives for these arguments, and which positions are no padding."""
    side = "decoder_" if len(graphs.steps) > 1 else ""
    ids = given[f"{side}input_ids"].long()
    mask = given.get(f"{side}attention_mask", torch.ones_like(ids)).long()
    source = {}
    if side and "input_features" in given:
        source = {"input_features": given["input_features"]}
    elif side:
        text = given["input_ids"].long()
        source_mask = given.get("attention_mask", torch.ones_like(text)).long()
        source = {"input_ids": text, "attention_mask": source_mask}
    # Unlike generation, a plain call counts the padding among the positions.
    places = given.get("position_ids", torch.arange(ids.shape[1])).long()
    return Decoding(graphs, len(ids), source).feed(ids, mask, places), mask.bool()


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)
