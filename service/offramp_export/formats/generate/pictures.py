"""A model that reads pictures, as three steps: tokens and pictures to embeddings, and a decoder.

A runtime puts the pictures' features in the places of their tokens, and gives the decoder nothing
else. So whatever more the decoder needs lies in further channels, which are 0 in the text: a 1 if
it must know those places, and the features that it adds after each of its first layers.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from offramp.snapshot import prompts
from offramp.snapshot.nesting import Steps, leaves
from offramp_export.formats.generate import grids
from offramp_export.formats.generate.learned import Learned
from offramp_export.formats.generate.steps import Decoder, Step, ids
from offramp_export.model.signature import Tensors, TensorSpec
from offramp_export.runtimes.decoding import (
    BATCH,
    FEATURES,
    GRID,
    IMAGES,
    LENGTH,
    MERGER,
    PATCHES,
)

_IN_TRANSFORMERS_JS = {("qwen2_vl", GRID): "grid_thw"}


class _Found(Exception):
    pass


class _Until(TorchFunctionMode):
    """Ends a call at the first operator after a module has returned.

    An exporter would lose track of its modules if their hook raised.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: Any = None

    def note(self, module: nn.Module, args: Any, result: Any) -> None:
        self.found = dict(leaves(result))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.found is not None:
            raise _Found
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class _Channels:
    own: int
    deep: int
    """For how many layers there are that many again."""
    marks: bool
    dtype: torch.dtype

    @property
    def further(self) -> int:
        return self.own * self.deep + self.marks

    def spec(self, name: str, *axes: str) -> TensorSpec:
        return TensorSpec(name, self.dtype, (*axes, self.own + self.further))


def steps_of(model: Any, learned: Learned, *, merges: bool) -> list[Step]:
    """With `merges`, one more puts the features in their places, for a runtime that does not."""
    table = model.get_input_embeddings().weight
    deep = len(getattr(model.config.vision_config, "deepstack_visual_indexes", None) or ())
    marks = "token_type_ids" in prompts.token_types(model, torch.zeros(0))
    channels = _Channels(table.shape[1], deep, marks, table.dtype)
    kinds = Embedder, Vision, *[Merger] * merges, EmbeddedDecoder
    return [kind(model, learned, channels) for kind in kinds]


class Embedder(Step):
    stem = "embed_tokens"

    def __init__(self, model: Any, learned: Learned, channels: _Channels) -> None:
        super().__init__(model, learned)
        self.channels, self.inputs = channels, [ids("input_ids", LENGTH)]
        self.outputs = [channels.spec("inputs_embeds", BATCH, LENGTH)]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        tokens = given["input_ids"]  # A picture's own may lie beyond the table.
        known = tokens.masked_fill(tokens == self.model.config.image_token_id, 0)
        return (pad(self.model.get_input_embeddings()(known), (0, self.channels.further)),)


class Merger(Embedder):
    stem = MERGER

    def __init__(self, model: Any, learned: Learned, channels: _Channels) -> None:
        super().__init__(model, learned, channels)
        self.inputs.append(channels.spec("image_features", FEATURES))

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        (text,), features = super().compute(given), pad(given["image_features"], (0, 0, 1, 0))
        is_picture = given["input_ids"] == self.model.config.image_token_id
        rows = is_picture.flatten().cumsum(0).view_as(is_picture)
        is_picture = is_picture & (rows < features.shape[0])
        return (torch.where(is_picture[..., None], features[rows * is_picture], text),)


class Vision(Step):
    stem = "vision_encoder"

    def __init__(self, model: Any, learned: Learned, channels: _Channels) -> None:
        super().__init__(model, learned)
        self._channels, self._example = channels, prompts.pictures(model, 3)
        if self._example["pixel_values"].dim() == 5:
            self._example = {name: torch.cat([t, t]) for name, t in self._example.items()}
        self._last = _last_to_hold(model, self._example)
        axes = {2: (PATCHES,), 5: (BATCH, IMAGES)}.get(
            self._example["pixel_values"].dim(), (IMAGES,)
        )
        self.inputs = [
            TensorSpec(
                _IN_TRANSFORMERS_JS.get((model.config.model_type, name), name),
                t.dtype,
                (IMAGES, 3) if name == GRID else (*axes, *t.shape[len(axes) :]),
            )
            for name, t in self._example.items()
        ]
        self.outputs = [channels.spec("image_features", FEATURES)]

    def example(self, length: int = 0) -> Tensors:
        return tuple(self._example.values())

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        pictures = dict(zip(self._example, given.values(), strict=True))
        count = pictures["pixel_values"].shape[0]
        with grids.packed(self.model, count) if GRID in pictures else nullcontext():
            features = self._features(pictures)
        return (pad(features, (0, int(self._channels.marks)), value=1),)

    def _features(self, pictures: Mapping[str, Tensor]) -> Tensor:
        if self._last is None:
            return prompts.image_features(self.model, pictures)
        module, until = self.model.get_submodule(self._last[0]), _Until()
        with module.register_forward_hook(until.note), suppress(_Found), until:
            prompts.image_features(self.model, pictures)
        deep = (until.found[("deepstack_features", n)] for n in range(self._channels.deep))
        return torch.cat([until.found[self._last[1]].flatten(0, -2), *deep], 1)


def _last_to_hold(model: Any, pictures: Mapping[str, Tensor]) -> tuple[str, Steps] | None:
    """The module that returns the features. After it, Python only deals them out by picture."""
    width = model.get_input_embeddings().weight.shape[1]
    returned: list[tuple[str, Steps, Tensor]] = []

    def note(name: str, result: Any) -> None:
        found = ((steps, t) for steps, t in leaves(result) if isinstance(t, Tensor) and t.dim() > 1)
        returned.extend((name, steps, t) for steps, t in found if t.shape[-1] == width)
        del returned[:-8]

    with ExitStack() as stack:
        for name, module in model.named_modules():
            hook = module.register_forward_hook(lambda _, __, result, name=name: note(name, result))
            stack.enter_context(hook)
        features = prompts.image_features(model, pictures)
    same = ((name, steps) for name, steps, t in returned[::-1] if t.flatten(0, -2).equal(features))
    return next(same, None)


class EmbeddedDecoder(Decoder):
    stem = "decoder_model_merged"

    def __init__(self, model: Any, learned: Learned, channels: _Channels) -> None:
        super().__init__(model, learned)
        self._channels, self.inputs[0] = channels, channels.spec("inputs_embeds", BATCH, LENGTH)

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        channels, embeddings, types = self._channels, given["inputs_embeds"], {}
        own, *further = embeddings.split(channels.own, -1)
        if channels.marks:
            past = given["attention_mask"].shape[1] - own.shape[1] + self.learned.in_decoder
            types["token_type_ids"] = pad((further.pop()[..., 0] > 0.5).long(), (past, 0))
        with ExitStack() as stack:
            for index, added in enumerate(further):
                layer = self.model.get_decoder().layers[index]
                stack.enter_context(layer.register_forward_hook(partial(_adding, added)))
            return self.decode(given, inputs_embeds=own, **types)


def _adding(features: Tensor, layer: nn.Module, args: Any, hidden: Tensor) -> Tensor:
    return hidden + features
