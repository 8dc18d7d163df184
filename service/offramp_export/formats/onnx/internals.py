"""The private APIs of PyTorch's ONNX exporters that Offramp's translations need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from onnxscript import evaluator, opset18
from onnxscript.function_libs.torch_lib.registration import default_registry
from onnxscript.rewriter import _matcher
from torch import _meta_registrations
from torch.onnx._internal.exporter import _building, _decomp, _registration, _schemas, _tensors
from torch.onnx._internal.torchscript_exporter import registration as legacy_registration
from torch.utils._pytree import tree_leaves

from offramp_export.internals import Patch

Table = Mapping[str, Callable[..., Any]]
"""Functions by the name of an operator."""


def new_value(dtype: ir.DataType | None, shape: Sequence[int | None] | None = None) -> Any:
    """A value that no node produces yet."""
    return _tensors.SymbolicTensor(
        opset18,
        type=None if dtype is None else ir.TensorType(dtype),
        shape=None if shape is None else ir.Shape(shape),
    )


@contextmanager
def recording() -> Iterator[list[ir.Node]]:
    """Collect the nodes that are built inside, apart from the graph being converted."""
    recorder = _building.OpRecorder(opset18, {})  # type: ignore[abstract]
    with evaluator.default_as(recorder):
        yield recorder.nodes


def add_node(node: ir.Node) -> None:
    """Add a node that `op` cannot build, since its number of outputs varies."""
    recorder: Any = evaluator.default()
    recorder.nodes.append(node)


def _by_operator(table: Table) -> Iterator[tuple[Any, str]]:
    """A library's own operators exist only once it is imported."""
    for name in table:
        if (operator := _registration._get_overload(name)) is not None:
            yield operator, name


def translation_table(translations: Table) -> dict[Any, Callable[..., Any]]:
    """The exporter's `custom_translation_table`. `NotImplemented` gets the stock translation."""

    def with_fallback(name: str) -> Callable[..., Any]:
        def translate(*args, **kwargs):  # type: ignore[no-untyped-def]  # The exporter would parse them.
            result = translations[name](*args, **kwargs)
            if result is not NotImplemented:
                return result
            if name not in default_registry:
                raise NotImplementedError(f"{name} has no translation for these arguments")
            return default_registry[name].overloads[0](*args, **kwargs)

        return translate

    return {operator: with_fallback(name) for operator, name in _by_operator(translations)}


def decomposing(decompositions: Table, on_complex: Table) -> Patch:
    """Add to the exporter's own pass of decompositions. A second pass would take as long again."""
    create = _decomp.create_onnx_friendly_decomposition_table

    def table(known: Any) -> dict[Any, Callable[..., Any]]:
        usual = create(known) | {
            op: decompositions[name] for op, name in _by_operator(decompositions)
        }
        return usual | {
            op: partial(_by_dtype, op, on_complex[name], usual.get(op))
            for op, name in _by_operator(on_complex)
        }

    return mock.patch.object(_decomp, create.__name__, table)


def _by_dtype(operator: Any, on_complex: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
    given = [getattr(each, "dtype", each) for each in tree_leaves((args, kwargs))]
    makes_complex = operator.overloadpacket in (torch.ops.aten.polar, torch.ops.aten.complex)
    if makes_complex or any(type(g) is complex or getattr(g, "is_complex", False) for g in given):
        return on_complex(operator, *args, **kwargs)
    if usual is None and operator._can_decompose():
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    return NotImplemented if usual is None else usual(*args, **kwargs)


_signatures = lru_cache(maxsize=2048)(_schemas.op_signature_from_function)


def signatures_read_once() -> Patch:
    """The exporter parses the annotations of every stock translation, in every export."""
    return mock.patch.object(_schemas, "op_signature_from_function", _signatures)


def exact_constants() -> Patch:
    """The optimizer takes 1e-8 for 0, and so drops the epsilon from `x / (norm + 1e-8)`."""
    return mock.patch.object(_matcher, "math", SimpleNamespace(isclose=lambda a, b, **_: a == b))


def legacy_symbolics(names: Sequence[str], replacement: Callable[..., Any]) -> Patch:
    """Have the TorchScript exporter call `replacement(stock, graph, *inputs)` for these operators.

    `stock` is its own symbolic function, or None.
    """
    registry = legacy_registration.registry
    find = registry.get_function_group

    def group_for(name: str) -> Any:
        group = find(name)
        if name not in names:
            return group
        return SimpleNamespace(get=lambda opset: partial(replacement, group and group.get(opset)))

    return mock.patch.object(registry, "get_function_group", group_for)


@contextmanager
def legacy_graph_unprinted() -> Iterator[None]:
    """After an error, the TorchScript exporter prints its whole graph, from C++."""
    with mock.patch.object(torch._C, "_jit_onnx_log"):
        yield


def allow_grouped_mm_in_any_dtype() -> None:
    """A CPU multiplies float32 too, but torch.export checks for what CUDA needs: bfloat16."""
    check: Any = _meta_registrations._meta_grouped_mm_common

    def result(a: Any, b: Any, **others: Any) -> Any:
        if (a.dim(), b.dim()) == (2, 3) and a.dtype == b.dtype and others["scale_a"] is None:
            return a.new_empty(a.shape[0], b.shape[2])
        return check(a, b, **others)

    _meta_registrations._meta_grouped_mm_common = result  # type: ignore[assignment]
