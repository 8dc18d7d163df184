"""Which arguments of a call may be labels, and the call without them.

Models in the style of Transformers compute their loss in `forward` when they are given labels, and
a served model has neither. Names only suggest that: the worker tries it.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from offramp.snapshot.format.inputs import Call
from offramp.snapshot.nesting import dotted, leaves
from offramp.snapshot.origin import package_of
from offramp.snapshot.prompts import pretrained
from offramp.snapshot.signatures import signature_of

_FOR_THE_LOSS = ("start_positions", "end_positions", "num_items_in_batch", "return_loss")


def is_loss(path: str, output: Any) -> bool:
    """Or something that only a loss is computed from, such as a detector's auxiliary outputs."""
    is_scalar = isinstance(output, Tensor) and output.is_floating_point() and not output.dim()
    return is_scalar or "loss" in path or path.startswith("auxiliary")


def suspected(
    model: nn.Module, method: str, call: Call, result: Any, names: Collection[str]
) -> tuple[str, ...]:
    """The optional arguments that are named like labels, if the result has a loss."""
    if not any(is_loss(dotted(steps), leaf) for steps, leaf in leaves(result)):
        return ()
    parameters = _parameters(model, method)
    return tuple(
        name
        for name in (*_positional(parameters)[: len(call[0])], *call[1])
        if "label" in name or name in _FOR_THE_LOSS or name in names
        if name not in parameters or parameters[name].default is not inspect.Parameter.empty
    )


def for_logits(model: nn.Module, method: str, call: Call, result: Any) -> Call | None:
    """The plain call, if a trainer had a language model skip its logits and compute a loss."""
    found = pretrained(model) if method == "forward" and isinstance(result, Mapping) else None
    if (
        found is None
        or package_of(type(found).forward) != "transformers"
        or "labels" not in call[1]
    ):
        return None
    if (
        result.get("logits") is not None
        or not found.can_generate()
        or not found.get_output_embeddings()
    ):
        return None
    own = signature_of(type(found).forward).parameters.keys() - {"labels", "logits_to_keep"}
    kept = {name: value for name, value in call[1].items() if name in own}
    return call[0], kept | _decoder_inputs(model, call[1])


def removed(model: nn.Module, method: str, call: Call, names: Collection[str]) -> Call:
    parameters, (args, kwargs) = _parameters(model, method), call
    passed = dict(zip(_positional(parameters), args, strict=False))
    kept = [parameters[name].default if name in names else arg for name, arg in passed.items()]
    kept += args[len(passed) :]
    while 0 < len(kept) <= len(passed) and list(passed)[len(kept) - 1] in names:
        kept.pop()
    keywords = {name: value for name, value in kwargs.items() if name not in names}
    return tuple(kept), keywords | _decoder_inputs(model, passed | kwargs)


def _parameters(model: nn.Module, method: str) -> Mapping[str, inspect.Parameter]:
    try:
        return signature_of(getattr(model, method)).parameters
    except ValueError:  # TorchScript's methods have none.
        return {}


def _positional(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    return [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _decoder_inputs(model: nn.Module, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """An encoder-decoder that gets none makes its decoder's input from the labels."""
    config, labels = getattr(model, "config", None), kwargs.get("labels")
    given = (
        kwargs.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds")
    )
    if not getattr(config, "is_encoder_decoder", False) or any(given):
        return {}
    if not isinstance(labels, Tensor) or labels.dim() != 2:
        return {}
    if callable(prepare := getattr(model, "prepare_decoder_input_ids_from_labels", None)):
        return {"decoder_input_ids": prepare(labels=labels)}
    assert config is not None
    shifted = labels.roll(1, 1)
    shifted[:, 0] = config.decoder_start_token_id
    return {"decoder_input_ids": shifted.masked_fill(shifted < 0, config.pad_token_id)}
