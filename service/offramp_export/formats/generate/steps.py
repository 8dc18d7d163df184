"""A Transformers model's encoder and its step of decoding, each with flat tensors in and out.

An empty past stands for the prompt, so one graph serves every step. The names and their order are
those that onnxruntime-genai, transformers.js and optimum-onnx look for.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from offramp.snapshot import prompts
from offramp.snapshot.signatures import signature_of
from offramp_export.formats.generate import caches
from offramp_export.formats.generate.caches import Layout, cache_in
from offramp_export.formats.generate.learned import Learned, longer
from offramp_export.model.signature import Tensors, TensorSpec
from offramp_export.runtimes.decoding import (
    BATCH,
    FEATURES,
    LENGTH,
    PAST,
    PAST_SOURCE,
    SOURCE,
    TOTAL,
    has_grid_positions,
    positions,
)

TRACED = {BATCH: 2, LENGTH: 3, PAST: 5, TOTAL: 8, SOURCE: 11, PAST_SOURCE: 4, FEATURES: 6}
"""No two are equal and none is 1, which an exporter would take for a rule."""

_USUAL_CHUNK = 64
_MASKED = "encoder_mask_length"


class Step(nn.Module):
    """What one graph computes. All of a model's steps know its weights by the same names."""

    stem: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def __init__(self, model: Any, learned: Learned) -> None:
        super().__init__()
        self.model: Any = model
        self.learned = learned
        self.training = False

    def forward(self, *tensors: Tensor) -> Tensors:
        return self.compute(dict(zip((s.name for s in self.inputs), tensors, strict=True)))

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        raise NotImplementedError

    def example(self, length: int = TRACED[LENGTH]) -> Tensors:
        sizes = TRACED | {LENGTH: length, TOTAL: TRACED[PAST] + length}
        sizes |= {_MASKED: TRACED[SOURCE], SOURCE: TRACED[SOURCE] + self.learned.in_encoder}
        return tuple(torch.ones(spec.shape_at(sizes), dtype=spec.dtype) for spec in self.inputs)

    def with_cache(self, cache: Any, **given: Any) -> Any:
        names = signature_of(type(self.model).forward).parameters
        name = next(
            (each for each in ("cache", "cache_params") if each in names), "past_key_values"
        )
        return self.model(**given, **{name: cache}, use_cache=True)


class Decoder(Step):
    stem = "model"

    def __init__(self, model: Any, learned: Learned) -> None:
        super().__init__(model, learned)
        results = [model(input_ids=prompts.tokens(model, *n), use_cache=True) for n in caches.SIZES]
        self.layout = Layout(model, *map(cache_in, results))
        self.leading = [ids("input_ids", LENGTH), ids("attention_mask", TOTAL)]
        """The inputs before the cache."""
        # Runtimes disagree on the positions of a text model that was cut out of one for pictures.
        if has_grid_positions(model):
            self.leading.append(TensorSpec("position_ids", torch.int64, (3, BATCH, LENGTH)))
        elif not any(hasattr(module, "mrope_section") for module in model.modules()):
            self.leading.append(ids("position_ids", LENGTH))
        self.inputs = [*self.leading, *self.layout.inputs(PAST)]
        self.outputs = [_logits(results[0]), *self.layout.outputs(TOTAL)]

    @property
    def chunk(self) -> int:
        """How many tokens a recurrence may take at a time. It is 0 for attention alone."""
        config = self.model.config.get_text_config(decoder=True)
        sizes = (getattr(config, name, None) or 0 for name in ("chunk_size", "mamba_chunk_size"))
        return 0 if self.layout.is_plain else max(_USUAL_CHUNK, *sizes)

    def example(self, length: int = 0) -> Tensors:
        return super().example(length or 2 * self.chunk + TRACED[LENGTH])

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        return self.decode(given, input_ids=given["input_ids"])

    def decode(self, given: Mapping[str, Tensor], **tokens: Tensor) -> Tensors:
        count, length = self.learned.in_decoder, given[self.inputs[0].name].shape[1]
        places = given.get("position_ids", positions(given["attention_mask"])[:, -length:])
        mask = longer(given["attention_mask"], count)
        past = self.learned.before(
            {spec.name: given[spec.name] for spec in self.layout.inputs(PAST)}
        )
        cache = self.layout.filled(past, mask.shape[1] - length)
        places = places + count if count else places
        mask = mask if self.layout.grows else mask[:, -length:]
        logits = self.with_cache(cache, **tokens, attention_mask=mask, position_ids=places).logits
        present = self.learned.after(self.layout.tensors(cache))
        if statically_known_true(length == 1):  # A step of one token expects no padding.
            for name in (spec.name for spec in self.layout.inputs(PAST) if PAST not in spec.shape):
                is_real = mask[:, -1].view(-1, *[1] * (past[name].dim() - 1)) != 0
                present[name] = torch.where(is_real, present[name], past[name])
        return logits, *present.values()


class Encoder(Step):
    stem = "encoder_model"

    def __init__(self, model: Any, learned: Learned) -> None:
        super().__init__(model, learned)
        given = prompts.source(model, 1, 2)
        (hidden,), is_text = self.compute(given), "input_ids" in given
        self.inputs = [
            ids(name, _MASKED if learned.in_encoder else SOURCE)
            if is_text
            else TensorSpec(name, t.dtype, (BATCH, *t.shape[1:]))
            for name, t in given.items()
        ]
        shape = BATCH, SOURCE if is_text else hidden.shape[1], hidden.shape[2]
        self.outputs = [TensorSpec("last_hidden_state", hidden.dtype, shape)]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        if count := self.learned.in_encoder:
            own = self.model.get_input_embeddings()(given["input_ids"])
            embeddings = torch.cat([self.learned.embeddings.expand(own.shape[0], -1, -1), own], 1)
            mask = longer(given["attention_mask"], count)
            given = {"inputs_embeds": embeddings, "attention_mask": mask}
        return (self.model.get_encoder()(**given)[0],)


class CrossDecoder(Step):
    """It projects only the encoder's positions that its cache lacks: all at first, then none."""

    stem = "decoder_model_merged"

    def __init__(self, model: Any, learned: Learned) -> None:
        super().__init__(model, learned)
        given = prompts.source(model, 1, 5)
        (hidden,) = Encoder(model, learned).compute(given)
        results = [
            model(
                decoder_input_ids=prompts.tokens(model, batch, length),
                encoder_outputs=_encoded(hidden.expand(batch, -1, -1)),
                use_cache=True,
            )
            for batch, length in caches.SIZES
        ]
        small, large = map(cache_in, results)
        self._own, self._cross = (
            Layout(model, getattr(small, name, None), getattr(large, name, None), side)
            for name, side in (
                ("self_attention_cache", "decoder."),
                ("cross_attention_cache", "encoder."),
            )
        )
        masked = _MASKED if learned.in_encoder else SOURCE
        self.inputs = [
            ids("input_ids", LENGTH),
            TensorSpec("encoder_hidden_states", hidden.dtype, (BATCH, SOURCE, hidden.shape[2])),
            *([ids("encoder_attention_mask", masked)] if "attention_mask" in given else []),
            *_by_layer(self._own.inputs(PAST) + self._cross.inputs(PAST_SOURCE)),
        ]
        present = _by_layer(self._own.outputs(TOTAL) + self._cross.outputs(SOURCE))
        self.outputs = [_logits(results[0]), *present]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        from transformers import EncoderDecoderCache

        past = self.learned.before({spec.name: given[spec.name] for spec in self._own.inputs(PAST)})
        projected = given[self._cross.inputs(PAST)[0].name].shape[2]
        own = self._own.filled(past, next(iter(past.values())).shape[2])
        cache = EncoderDecoderCache(own, cross := self._cross.filled(given, projected))
        cache.is_updated = dict.fromkeys(range(len(cross.layers)), False)
        tokens, hidden = given["input_ids"], given["encoder_hidden_states"]
        masks = {}
        if (mask := given.get("encoder_attention_mask")) is not None:
            # With 4 dimensions it is used as it is, and not cut to the positions that are passed.
            hides = longer(mask, self.learned.in_encoder) == 0
            added = torch.where(hides, torch.finfo(hidden.dtype).min, 0).to(hidden.dtype)
            masks["attention_mask"] = added[:, None, None].expand(-1, 1, tokens.shape[1], -1)
        lacking = _encoded(hidden[:, projected:])
        logits = self.with_cache(
            cache, decoder_input_ids=tokens, encoder_outputs=lacking, **masks
        ).logits
        present = self.learned.after(self._own.tensors(own)) | self._cross.tensors(cross)
        return logits, *(present[spec.name] for spec in self.inputs if spec.name in present)


def ids(name: str, length: str) -> TensorSpec:
    return TensorSpec(name, torch.int64, (BATCH, length))


def _encoded(hidden: Tensor) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(hidden)


def _logits(result: Any) -> TensorSpec:
    return TensorSpec("logits", result.logits.dtype, (BATCH, LENGTH, result.logits.shape[2]))


def _by_layer(specs: list[TensorSpec]) -> list[TensorSpec]:
    return sorted(specs, key=lambda spec: int(spec.name.split(".")[1]))
