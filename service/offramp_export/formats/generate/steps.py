"""A Transformers model's encoder and its step of decoding, each with flat tensors in and out.

An empty past stands for the prompt, so one graph serves every step. The names and their order are
those that onnxruntime-genai, transformers.js and optimum-onnx look for.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot import prompts
from offramp.snapshot.options import GENERATE
from offramp_export.model.on_worker import OnWorker
from offramp_export.model.signature import Tensors, TensorSpec
from offramp_export.refusal import Refusal
from offramp_export.runtimes.decoding import BATCH, LENGTH, PAST, PAST_SOURCE, SOURCE, TOTAL

TRACED = {BATCH: 2, LENGTH: 3, PAST: 5, TOTAL: 8, SOURCE: 11, PAST_SOURCE: 4}
"""No two are equal and none is 1, which an exporter would take for a rule."""

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")

Pairs = list[tuple[Tensor, Tensor]]


class Step(nn.Module):
    """What one graph computes."""

    stem: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]

    def __init__(self, model: Any, upcast: bool) -> None:
        super().__init__()
        self.model: Any = model
        self.training = False
        self._upcast = upcast

    def forward(self, *tensors: Tensor) -> Tensors:
        with OnWorker(upcast=self._upcast):
            return self.compute(dict(zip((s.name for s in self.inputs), tensors, strict=True)))

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        raise NotImplementedError


class Decoder(Step):
    stem = "model"

    def __init__(self, model: Any, upcast: bool) -> None:
        super().__init__(model, upcast)
        result = model(input_ids=prompts.tokens(model, 1, 2), use_cache=True)
        pairs = pairs_of(model, getattr(result, "past_key_values", None))
        self.inputs = [
            _ids("input_ids", LENGTH),
            _ids("attention_mask", TOTAL),
            _ids("position_ids", LENGTH),
            *_cache("past_key_values", {"": (pairs, PAST)}),
        ]
        self.outputs = [_logits(result), *_cache("present", {"": (pairs, TOTAL)})]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        cache = filled(past_of(given, ""))
        named = {spec.name: given[spec.name] for spec in self.inputs[:3]}
        logits = self.model(**named, past_key_values=cache, use_cache=True).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


class Encoder(Step):
    stem = "encoder_model"

    def __init__(self, model: Any, upcast: bool) -> None:
        super().__init__(model, upcast)
        given = prompts.source(model, 1, 2)
        hidden = model.get_encoder()(**given)[0]
        is_text = "input_ids" in given
        self.inputs = [
            _ids(name, SOURCE) if is_text else TensorSpec(name, t.dtype, (BATCH, *t.shape[1:]))
            for name, t in given.items()
        ]
        shape = BATCH, SOURCE if is_text else hidden.shape[1], hidden.shape[2]
        self.outputs = [TensorSpec("last_hidden_state", hidden.dtype, shape)]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        return (self.model.get_encoder()(**given)[0],)


class CrossDecoder(Step):
    """It projects only the encoder's positions that its cache lacks: all at first, then none."""

    stem = "decoder_model_merged"

    def __init__(self, model: Any, upcast: bool) -> None:
        super().__init__(model, upcast)
        given = prompts.made_up_call(model)
        result = model(**given, use_cache=True)
        cache, hidden = result.past_key_values, result.encoder_last_hidden_state
        own = pairs_of(model, getattr(cache, "self_attention_cache", cache))
        cross = pairs_of(model, cache.cross_attention_cache)
        self.inputs = [
            _ids("input_ids", LENGTH),
            TensorSpec("encoder_hidden_states", hidden.dtype, (BATCH, SOURCE, hidden.shape[2])),
            *([_ids("encoder_attention_mask", SOURCE)] if "attention_mask" in given else []),
            *_cache("past_key_values", {"decoder.": (own, PAST), "encoder.": (cross, PAST_SOURCE)}),
        ]
        present = _cache("present", {"decoder.": (own, TOTAL), "encoder.": (cross, SOURCE)})
        self.outputs = [_logits(result), *present]

    def compute(self, given: Mapping[str, Tensor]) -> Tensors:
        from transformers import EncoderDecoderCache
        from transformers.modeling_outputs import BaseModelOutput

        own, cross = filled(past_of(given, "decoder.")), filled(past_of(given, "encoder."))
        cache = EncoderDecoderCache(own, cross)
        cache.is_updated = dict.fromkeys(range(len(cross.layers)), False)
        ids, hidden = given["input_ids"], given["encoder_hidden_states"]
        masks = {}
        if (mask := given.get("encoder_attention_mask")) is not None:
            # With 4 dimensions it is used as it is, and not cut to the positions that are passed.
            added = torch.where(mask == 0, torch.finfo(hidden.dtype).min, 0).to(hidden.dtype)
            masks["attention_mask"] = added[:, None, None].expand(-1, 1, ids.shape[1], -1)
        lacking = hidden[:, cross.layers[0].keys.shape[2] :]
        logits = self.model(
            decoder_input_ids=ids,
            encoder_outputs=BaseModelOutput(lacking),
            past_key_values=cache,
            use_cache=True,
            **masks,
        ).logits
        layers = (layer for both in zip(own.layers, cross.layers, strict=True) for layer in both)
        return logits, *(t for layer in layers for t in (layer.keys, layer.values))


def steps_of(model: Any, upcast: bool) -> list[Step]:
    """The decoder comes last."""
    kinds = (Encoder, CrossDecoder) if model.config.is_encoder_decoder else (Decoder,)
    return [kind(model, upcast) for kind in kinds]


def filled(pairs: Pairs, config: Any = None) -> Any:
    """Without `config`, a cache keeps every position, and the masks alone apply any window."""
    from transformers import DynamicCache

    cache: Any = DynamicCache(config=config)
    for index, pair in enumerate(pairs):
        cache.update(*pair, index)
        if config is None:  # `update` joins them to an empty tensor of another rank.
            cache.layers[index].keys, cache.layers[index].values = pair
    return cache


def past_of(given: Mapping[str, Tensor], part: str) -> Pairs:
    keys = [name for name in given if name.startswith("past_") and name.endswith(f".{part}key")]
    return [(given[name], given[name.removesuffix("key") + "value"]) for name in keys]


def pairs_of(model: Any, cache: Any) -> Pairs:
    layers = getattr(cache, "layers", None) or ()
    odd = [layer for layer in layers if type(layer).__name__ not in _PLAIN_LAYERS]
    if type(cache).__name__ != "DynamicCache" or odd or any(each.keys is None for each in layers):
        kept = f"a {type(odd[0] if odd else cache).__name__}" if cache is not None else "no cache"
        raise Refusal(
            "unsupported_cache",
            f"{type(model).__name__} keeps {kept}, and {GENERATE} can express only the keys and "
            "values of each layer. Ask for 'onnx', which has no cache.",
        )
    return [(layer.keys, layer.values) for layer in layers]


def _ids(name: str, length: str) -> TensorSpec:
    return TensorSpec(name, torch.int64, (BATCH, length))


def _logits(result: Any) -> TensorSpec:
    return TensorSpec("logits", result.logits.dtype, (BATCH, LENGTH, result.logits.shape[2]))


def _cache(prefix: str, parts: Mapping[str, tuple[Pairs, str]]) -> Sequence[TensorSpec]:
    return [
        TensorSpec(
            f"{prefix}.{index}.{part}{kind}", t.dtype, (BATCH, t.shape[1], length, t.shape[3])
        )
        for index in range(len(next(iter(parts.values()))[0]))
        for part, (pairs, length) in parts.items()
        for kind, t in zip(("key", "value"), pairs[index], strict=True)
    ]
