"""Queries, keys and values as onnxruntime's attention takes them: with the heads side by side."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from offramp_export.formats.onnx.building import Nodes, constant_of

MICROSOFT = "com.microsoft"
_SWAPPED = [0, 2, 1, 3]


def side_by_side(nodes: Nodes, heads: Any) -> ir.Value:
    """From (batch, heads, length, size) to (batch, length, heads * size).

    Most models have just made the first from the second, and perhaps rotated it.
    """
    if rotation := _rotation(heads):
        unrotated, *tables = rotation
        rows, places = _tables(nodes, tables, heads.shape[3])
        given = [side_by_side(nodes, unrotated), places, *rows]
        return nodes.several(1, "RotaryEmbedding", given, domain=MICROSOFT)[0]
    swap = _made_by("Transpose", heads)
    if not swap or list(swap.attributes.get_ints("perm")) != _SWAPPED:
        return _joined(nodes, nodes.add("Transpose", heads, perm=_SWAPPED))
    split = _made_by("Reshape", swap.inputs[0])
    flat = split.inputs[0] if split else None
    if flat and flat.shape and list(flat.shape)[:-1] == list(split.outputs[0].shape or ())[:2]:
        return flat  # type: ignore[no-any-return]
    return _joined(nodes, swap.inputs[0])


def _joined(nodes: Nodes, value: ir.Value) -> ir.Value:
    return nodes.add("Reshape", value, nodes.constant([0, 0, -1]))


def _made_by(operator: str, value: Any) -> Any:
    node = value.producer()
    return node if node and node.op_type == operator else None


def _rotation(value: Any) -> tuple[Any, Any, Any] | None:
    """The three of `x * cos + cat(-x[..., half:], x[..., :half]) * sin`, if that is the value."""
    terms = [_made_by("Mul", each) for each in getattr(_made_by("Add", value), "inputs", ())]
    if not terms or not all(terms):
        return None
    (x, cos), (turned, sin) = (each.inputs for each in terms)
    halves, size = list(getattr(_made_by("Concat", turned), "inputs", ())), value.shape[3]
    negated = _made_by("Neg", halves[0]) if len(halves) == 2 else None
    if not negated or not all(_is_for_all_heads(each, size) for each in (cos, sin)):
        return None
    found = [_cut(each, x, size) for each in (halves[1], negated.inputs[0])]
    return (x, cos, sin) if found == [range(size // 2), range(size // 2, size)] else None


def _is_for_all_heads(table: Any, size: int) -> bool:
    return (
        bool(table.shape)
        and len(table.shape) == 4
        and (table.shape[1], table.shape[3]) == (1, size)
    )


def _cut(value: Any, whole: Any, size: int) -> range | None:
    """Which of the last axis of `whole` it is."""
    node = _made_by("Slice", value)
    if not node or node.inputs[0] is not whole:
        return None
    match [constant_of(each) for each in node.inputs[1:]]:
        case [[start], [end], [3 | -1]] | [[start], [end], [3 | -1], [1]]:
            return range(size)[start:end]
    return None


def _tables(nodes: Nodes, tables: list[Any], size: int) -> tuple[list[ir.Value], ir.Value]:
    """The kernel looks its angles up by position, so each token's own become one row of a table.

    It takes one half of a head's angles for both, and the trials fail if they differ.
    onnxruntime finds that all layers compute the same here, and does it once.
    """
    half = [nodes.constant([each]) for each in (0, size // 2, 3)]
    rows = [nodes.add("Flatten", nodes.add("Slice", each, *half), axis=3) for each in tables]
    shape = nodes.add("Gather", nodes.add("Shape", tables[0]), nodes.constant([0, 2]))
    count = nodes.add("ReduceProd", shape, keepdims=0)
    places = nodes.add("Range", nodes.constant(0), count, nodes.constant(1))
    return rows, nodes.add("Reshape", places, shape)
