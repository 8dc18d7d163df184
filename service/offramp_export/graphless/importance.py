"""How strongly the trainer's calls drive each column of each weight, for a quantizer to go by."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.weights.wrappers import unwrapped_key
from offramp_export.graphless.trained import Trained


def mean_squares(trained: Trained, calls: Iterable[tuple[Call, Tensor]]) -> dict[str, Tensor]:
    """Of each linear layer's inputs, by its weight's name. A call comes with where its text is."""
    sums, counts = dict[str, Tensor](), dict[str, int]()

    def note(name: str, is_text: Tensor, layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args and args[0].shape[:-1] == is_text.shape:
            rows = args[0][is_text].float()
            sums[name] = rows.square().sum(0) + sums.get(name, 0)
            counts[name] = len(rows) + counts.get(name, 0)

    layers = {
        name: layer
        for path, layer in trained.inner.named_modules()
        if (name := f"{unwrapped_key(trained.inner, path)}.weight") in trained.base
        and hasattr(layer, "in_features")
    }
    for call, is_text in calls:
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(note, name, is_text)))
            trained.prepared.method.outputs(call)
    means = {name: total / counts[name] for name, total in sums.items()}
    return {name: each for name, each in means.items() if torch.isfinite(each).all()}
