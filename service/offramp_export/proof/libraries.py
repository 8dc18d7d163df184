"""Shows whether another version of Transformers changes a model, by building it a second time.

A rebuilt model has the trainer's objects and the worker's code. If a version moved a step from one
class to another, that mixture skips it, while a model that the worker builds from the config does
not.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from offramp.snapshot.origin import package_of
from offramp_export.model.flat import FlatModel, as_tuple
from offramp_export.reference.compare import AverageTolerance
from offramp_export.reference.reference import Reference, copies
from offramp_export.refusal import Refusal


def check_second_build(reference: Reference, difference: str) -> None:
    """Refuse the model if a second build disagrees. `difference` names the two versions."""
    flat, example = reference.flat, reference.example
    holder = nn.ModuleDict({"model": flat.model})
    pairs = [(parent, name, _built_again(child)) for parent, name, child in _outermost(holder)]
    if not pairs or any(fresh is None for _, _, fresh in pairs):
        return
    originals = [(parent, name, parent._modules[name]) for parent, name, _ in pairs]
    if not any(
        _is_built_otherwise(a, b) for (*_, a), (*_, b) in zip(originals, pairs, strict=True)
    ):
        return
    try:
        for parent, name, fresh in pairs:
            parent._modules[name] = fresh
        second = FlatModel(holder["model"], flat.method, flat.call, flat.positional, flat.upcast)
        second.kept = flat.kept
        outputs = as_tuple(second(*copies(example.inputs)))
    except Exception:
        return
    finally:
        for parent, name, original in originals:
            parent._modules[name] = original
    tolerance = AverageTolerance(10 * reference.tolerance.precision)
    for name, theirs, ours in zip(reference.output_names, outputs, example.outputs, strict=False):
        if not (found := tolerance.compare(theirs, ours)).passes:
            raise Refusal(
                "library_version",
                f"{difference} That matters: against a model that the worker builds from the same "
                f"config and weights, the output {name!r} {found.detail}. Give the worker the "
                "trainer's version.",
            )


def _outermost(parent: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for name, child in parent.named_children():
        if isinstance(child, base) and package_of(type(child)) == "transformers":
            yield parent, name, child
        else:
            yield from _outermost(child)


def _built_again(model: Any) -> nn.Module | None:
    """None for a model that the user has changed, which a second build would not resemble."""
    for module in model.modules():
        if package_of(type(module)) not in ("transformers", "torch") or module._forward_hooks:
            return None
    with suppress(Exception):
        fresh, found = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=model.state_dict(),
            dtype=model.dtype,
            output_loading_info=True,
        )
        return None if found["missing_keys"] or found["unexpected_keys"] else fresh.eval()
    return None


def _is_built_otherwise(rebuilt: Any, fresh: Any) -> bool:
    """Otherwise a difference would be a setting that the user changed, and not the version."""

    def layout(model: nn.Module) -> set[tuple[str, object]]:
        return {
            (name, part)
            for name, module in model.named_modules()
            for part in (type(module), *module._buffers, *vars(module))
        }

    return bool(layout(fresh) - layout(rebuilt))
