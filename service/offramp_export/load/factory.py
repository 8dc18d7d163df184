"""A model from a function that the operator allows."""

from __future__ import annotations

import fnmatch
import importlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot.format.description import Factory, Twin
from offramp.snapshot.format.inputs import Inputs
from offramp_export.load import twin
from offramp_export.load.keys import (
    check_fit,
    other_shapes,
    without_prefixes,
)
from offramp_export.prepare.steps import unwrapped
from offramp_export.refusal import Refusal, refusal_for
from offramp_export.workspace import JobConfig

_NAME = re.compile(r"(\w+(?:\.\w+)*):([^\W_]\w*)")


def from_factory(
    named: Factory, weights: Mapping[str, Any], config: JobConfig, inputs: Inputs
) -> nn.Module:
    function = _resolve(named.factory, config)
    try:
        model = function(**named.arguments)
    except Exception as error:
        raise refusal_for(
            error, "bad_architecture", named.factory, "Check its arguments."
        ) from error
    if not isinstance(model, nn.Module):
        raise Refusal(
            "bad_architecture", f"{named.factory} returns a {type(model).__name__}, not a module."
        )
    model = unwrapped(model)
    if isinstance(named, Twin):
        is_proved = inputs.expected_outputs is not None
        weights = twin.bound(model, named.layers, weights, is_proved=is_proved)
    _load(model, weights, named.factory)
    return model


def _resolve(name: str, config: JobConfig) -> Any:
    parts = _NAME.fullmatch(name)
    if parts is None:
        raise Refusal("bad_architecture", f"{name!r} is not of the form package.module:function.")
    patterns = [p for p in config.allowed_factories if fnmatch.fnmatchcase(name, p)]
    if not patterns:
        raise Refusal(
            "factory_not_allowed",
            f"The server does not allow the factory {name}. Its operator can add it to "
            "OFFRAMP_ALLOWED_FACTORIES.",
        )
    try:
        function = getattr(importlib.import_module(parts[1]), parts[2])
    except Exception as error:
        advice = "Check the name, and that its package is installed on the worker."
        raise refusal_for(error, "bad_architecture", f"Importing {name}", advice) from error
    # `zoo:*` must not reach whatever `zoo` happens to import, such as `subprocess.run`.
    home = str(getattr(function, "__module__", "")).partition(".")[0]
    if name not in patterns and home != parts[1].partition(".")[0]:
        raise Refusal(
            "factory_not_allowed",
            f"{name} is defined in another package, so a wildcard does not allow it.",
        )
    return function


def _load(model: nn.Module, weights: Mapping[str, Any], name: str) -> None:
    own = model.state_dict(keep_vars=True)
    given = without_prefixes(weights, own)
    _restore_ties(own, given)
    check_fit(name, own.keys() - given.keys(), given.keys() - own.keys(), other_shapes(given, own))
    # Assigning keeps the checkpoint's dtypes, and its memory.
    model.load_state_dict(given, assign=True)


def _restore_ties(own: Mapping[str, Any], given: dict[str, Any]) -> None:
    """Checkpoints hold a tied tensor under one of its keys, or as equal copies."""
    groups: dict[int, list[str]] = {}
    for key, value in own.items():
        if isinstance(value, Tensor):
            groups.setdefault(id(value), []).append(key)
    for keys in groups.values():
        present = [given[key] for key in keys if isinstance(given.get(key), Tensor)]
        if len(keys) > 1 and present and all(torch.equal(present[0], t) for t in present[1:]):
            is_parameter = isinstance(own[keys[0]], nn.Parameter)
            shared = nn.Parameter(present[0], requires_grad=False) if is_parameter else present[0]
            given.update(dict.fromkeys(keys, shared))
