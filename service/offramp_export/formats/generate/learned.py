"""What prompt tuning and prefix tuning put before every input, as weights of the graphs.

Whatever the method, a decoder sees only keys and values there, and those depend on no input. So
they are computed once, and the cache that a runtime carries holds the real tokens alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot import prompts
from offramp.snapshot.options import GENERATE
from offramp_export.formats.generate.caches import cache_in
from offramp_export.refusal import Refusal


class Learned(nn.Module):
    """It is empty for any other model."""

    def __init__(self, outer: Any) -> None:
        super().__init__()
        self.in_decoder = self.in_encoder = 0
        """How many positions come before the real ones."""
        config, model = getattr(outer, "active_peft_config", None), prompts.pretrained(outer)
        if not getattr(config, "is_prompt_learning", False):
            return
        count, prompt = config.num_virtual_tokens, outer.get_prompt(1)  # type: ignore[union-attr]
        if isinstance(prompt, Tensor) and model.config.is_encoder_decoder:
            self.in_encoder, self.embeddings = count, nn.Buffer(prompt[:, :count].clone())
            return
        if isinstance(prompt, Tensor):
            prompt = cache_in(model(inputs_embeds=prompt, use_cache=True))
        self.in_decoder = count
        for index, layer in enumerate(getattr(prompt, "self_attention_cache", prompt).layers):
            if getattr(layer, "keys", None) is None or layer.keys.shape[2] != count:
                message = (
                    f"{GENERATE} takes a learned prompt only where each layer attends to all of it."
                )
                raise Refusal("unsupported_cache", f"{message} Ask for 'onnx'.")
            self.register_buffer(f"key_{index}", layer.keys.clone())
            self.register_buffer(f"value_{index}", layer.values.clone())

    def before(self, past: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A decoder's own keys and values, with the learned ones in front."""

        def joined(name: str, tensor: Tensor) -> Tensor:
            _, index, *_, kind = name.split(".")
            own = self.get_buffer(f"{kind}_{index}")
            return torch.cat([own.expand(tensor.shape[0], -1, -1, -1), tensor], 2)

        return {name: joined(name, t) if self.in_decoder else t for name, t in past.items()}

    def after(self, present: Mapping[str, Tensor]) -> dict[str, Tensor]:
        count = self.in_decoder
        return {name: t[:, :, count:] if count else t for name, t in present.items()}


def longer(mask: Tensor, count: int) -> Tensor:
    return torch.cat([mask.new_ones(mask.shape[0], count), mask], 1) if count else mask
