"""A model from a class of the Transformers library. A config is data, and selects no other code."""

from __future__ import annotations

import importlib
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot.format.description import Transformers
from offramp_export.load.keys import (
    check_fit,
    other_shapes,
    without_prefixes,
)
from offramp_export.refusal import Refusal, refusal_for, some

# Pointers to a repository's own code. The library's class is used whatever they say.
_IGNORED = {"auto_map", "custom_pipelines", "trust_remote_code", "_name_or_path", "name_or_path"}
_FOREIGN = {"quantization_config", "use_timm_backbone", "use_pretrained_backbone", "kernel_config"}
_FOREIGN |= {"backbone", "transformers_weights", "use_kernels", "allow_all_kernels"}


def from_transformers(
    named: Transformers, weights: Mapping[str, Any]
) -> tuple[nn.Module, list[str]]:
    """The model, and any warnings."""
    config = _cleaned(named.config)
    try:
        library = importlib.import_module("transformers")
        cls, settings = _resolve(library, named.class_name, config)
        with torch.device("meta"):
            own = cls(settings).state_dict()
        given = without_prefixes(weights, own)
        check_fit(named.class_name, (), (), other_shapes(given, own))
        library.utils.logging.disable_progress_bar()
        # This also knows the names that older checkpoints use, and which keys are tied.
        model, found = cls.from_pretrained(
            None,
            config=settings,
            state_dict=given,
            dtype=_main_dtype(weights),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except Refusal:
        raise
    except Exception as error:
        advice = "Check the class and the config, and that the worker has `offramp[transformers]`."
        raise refusal_for(
            error, "bad_architecture", f"Building {named.class_name}", advice
        ) from error

    # Published checkpoints hold the heads of other tasks. More of the same layers is a misfit.
    layers = set(map(_layer_of, own))
    surplus = {key for key in found["unexpected_keys"] if _layer_of(key) in layers}
    reshaped = {key: shapes for key, *shapes in found["mismatched_keys"]}
    check_fit(named.class_name, found["missing_keys"], surplus, reshaped)
    unused = sorted(found["unexpected_keys"])
    assert isinstance(model, nn.Module)
    return model, [
        f"{named.class_name} has no use for the weights {some(unused)}."
    ] if unused else []


def _layer_of(key: str) -> str:
    return re.sub(r"\d+", "#", key.rpartition(".")[0])


def _main_dtype(weights: Mapping[str, Any]) -> torch.dtype:
    elements: Counter[torch.dtype] = Counter({torch.float32: 0})
    for value in weights.values():
        if isinstance(value, Tensor) and value.is_floating_point():
            elements[value.dtype] += value.numel()
    return elements.most_common(1)[0][0]


def _resolve(library: Any, name: str, config: dict[str, Any]) -> tuple[Any, Any]:
    cls = getattr(library, name, None) if name.isidentifier() else None
    if name.startswith("AutoModel") and isinstance(cls, type):
        settings = library.CONFIG_MAPPING[config.get("model_type")].from_dict(config)
        with torch.device("meta"):
            cls = type(cls.from_config(settings, trust_remote_code=False))  # type: ignore[attr-defined]
    is_model = isinstance(cls, type) and issubclass(cls, library.PreTrainedModel)
    if (
        not is_model
        or not cls.__module__.startswith("transformers.models.")
        or "timm" in cls.__module__
    ):
        raise Refusal(
            "bad_architecture",
            f"{name!r} is not a model class of Transformers {library.__version__}. A model with "
            "code of its own must be submitted as a live model, or through a factory.",
        )
    return cls, cls.config_class.from_dict(config)  # type: ignore[union-attr]


def _cleaned(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_cleaned, node))
    if not isinstance(node, dict):
        return node
    kept = {}
    for key, value in node.items():
        is_choice = "_implementation" in key
        if (
            (key in _FOREIGN and value and not isinstance(value, dict if key == "backbone" else ()))
            or (key == "model_type" and str(value).startswith("timm"))
            or (is_choice and "/" in str(value))
        ):
            raise Refusal(
                "bad_architecture",
                f"The config sets {key}={value!r:.80}, which selects code outside the Transformers "
                "library. Remove it, or submit the live model.",
            )
        # Flash and flex attention compute the same as the default, which runs on a CPU.
        if not (key in _IGNORED or key.startswith("__") or (is_choice and value != "eager")):
            kept[key] = _cleaned(value)
    return kept
