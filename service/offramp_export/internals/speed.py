"""Patches that make torch.export and the ONNX exporter quicker, and change no result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from onnxscript.rewriter import MatchResult
from onnxscript.rewriter._matcher import SimplePatternMatcher
from torch.export import _unlift, exported_program
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.onnx._internal._lazy_import import onnxscript_apis  # type: ignore[attr-defined]

from offramp_export.internals import Patch

_ARITHMETIC = ("add", "sub", "mul", "sym_max", "eq", "ne", "lt", "gt", "ge", "and_", "or_")


def arithmetic_remembered() -> Patch:
    """The strides of each traced tensor are worked out anew, from the same few symbolic sizes."""

    def remembering(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        results: dict[Any, Any] = {}

        def remembered(a: Any, b: Any) -> Any:
            # Without a hint, a size depends on values. Under a proxy, the step becomes a node.
            if a._hint is None or getattr(b, "_hint", None) is None or get_proxy_mode():
                return operation(a, b)
            known = id(a.shape_env), a.shape_env._replacements_version_counter
            key = known, a._expr, a._hint, a.pytype, b._expr, b._hint, b.pytype
            if key not in results:
                results[key] = operation(a, b)  # It keeps the environment, and so its id, alive.
            fresh = object.__new__(SymNode)  # Tracers tell nodes apart by identity.
            vars(fresh).update(vars(results[key]))
            return fresh

        return remembered

    patches: dict[str, Any] = {name: remembering(getattr(SymNode, name)) for name in _ARITHMETIC}
    return mock.patch.multiple(SymNode, **patches)  # type: ignore[no-any-return]


def constancy_remembered() -> Patch:
    """At each use of a size, torch has sympy walk all of its expression in search of a symbol."""
    return mock.patch.object(sympy.Expr, "is_number", property(cache(sympy.Expr.is_number.fget)))


@contextmanager
def linear_in_weights() -> Iterator[None]:
    """Mend two steps of torch.export whose time grows with the square of the number of weights."""

    def assign(original: Any, value: Any, module: Any, target: str, *args: Any, **kw: Any) -> None:
        # It searches every parent's children for copies that only `unflatten` makes.
        *path, field = target.split(".")
        for name in path:
            if not hasattr(module, name):
                setattr(module, name, torch.nn.Module())
            module = getattr(module, name)
        original(value, module, field, *args, **kw)

    def populate(original: Any, metadata: Any, module: Any, signature: Any) -> None:
        # It reads these two properties for each weight, and each read walks all of the weights.
        read_once = SimpleNamespace(
            inputs_to_parameters=signature.inputs_to_parameters,
            inputs_to_buffers=signature.inputs_to_buffers,
        )
        original(metadata, module, read_once)

    with ExitStack() as stack:
        for owner, name, quicker in (
            (_unlift, "_assign_attr", assign),
            (exported_program, "_populate_param_buffer_metadata_to_new_gm", populate),
        ):
            if original := getattr(owner, name, None):
                stack.enter_context(mock.patch.object(owner, name, partial(quicker, original)))
        yield


def linear_in_nodes() -> Patch:
    """For a pattern with several outputs, onnxscript indexes the whole graph at every node.

    Let it do so only at a node whose operator the pattern starts with.
    """
    search: Any = SimplePatternMatcher.match

    def match(matcher: Any, model: Any, graph: Any, node: Any, **options: Any) -> Any:
        if not matcher.pattern.has_single_output_node:
            start = matcher.pattern.output_nodes[0].op_identifier()
            if start is not None and start[1] != node.op_type:
                return MatchResult().fail("The pattern starts with another operator.")
        return search(matcher, model, graph, node, **options)

    return mock.patch.object(SimplePatternMatcher, "match", match)


_translations = cache(onnxscript_apis.get_torchlib_ops)


def translations_listed_once() -> Patch:
    """To list its translations, onnxscript parses the source of some 500, in every export.

    The list is kept, and not torch's table, which depends on the operators that a model has loaded.
    """
    return mock.patch.object(onnxscript_apis, "get_torchlib_ops", _translations)
