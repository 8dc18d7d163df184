"""Runs a folder's graphs from step to step, as a server would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from offramp_export.formats.generate.steps import BATCH, PAST, PAST_SOURCE, Step
from offramp_export.reference.artifact import Runner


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

    def feed(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """The logits for these next tokens."""
        mask = torch.ones_like(ids) if mask is None else mask
        whole = self.state["attention_mask"] = torch.cat([self.state["attention_mask"], mask], 1)
        given = {"input_ids": ids, "position_ids": positions(whole)[:, -ids.shape[1] :]}
        outputs = self._graphs.run(-1, self.state | given)
        logits = outputs.pop("logits")
        self.state |= {name.replace("present", "past_key_values"): t for name, t in outputs.items()}
        return logits


def positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)
