"""Takes the labels out of a recorded call, and the loss out of its result.

Models in the style of Transformers compute their loss in `forward` when they are given labels. A
served model has neither.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from offramp.snapshot.format.inputs import Call

_FOR_THE_LOSS = ("start_positions", "end_positions", "num_items_in_batch", "return_loss")


def without_labels(
    model: nn.Module, method: str, call: Call, result: Any, names: Collection[str]
) -> tuple[Call, Any]:
    """The call and its result as they would be with no labels. `names` adds to the usual ones."""
    rest = _without_loss(result)
    if rest is result:  # An input such as `class_labels` is then a real one.
        return call, result
    args, kwargs = call
    parameters = inspect.signature(operator.attrgetter(method)(model)).parameters

    def is_label(name: str) -> bool:
        is_optional = (
            name not in parameters or parameters[name].default is not inspect.Parameter.empty
        )
        return is_optional and ("label" in name or name in _FOR_THE_LOSS or name in names)

    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    kept = list(args)
    while 0 < len(kept) <= len(positional) and is_label(positional[len(kept) - 1]):
        kept.pop()
    keywords = {name: value for name, value in kwargs.items() if not is_label(name)}
    if (len(kept), len(keywords)) == (len(args), len(kwargs)):
        return call, result
    return (tuple(kept), keywords | _decoder_inputs(model, kwargs)), rest


def _without_loss(result: Any) -> Any:
    """The same object if it has no loss."""
    if isinstance(result, Mapping):
        rest = {key: value for key, value in result.items() if "loss" not in str(key)}
        return rest if len(rest) < len(result) else result
    if type(result) in (tuple, list) and any(map(_is_scalar, result)):
        others = [value for value in result if not _is_scalar(value)]
        return others[0] if len(others) == 1 else others
    return None if _is_scalar(result) else result


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and not value.dim()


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
