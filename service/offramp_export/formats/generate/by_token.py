"""A decoder for any number of tokens, as a loop around its graph for one.

Some recurrences go on from a state only one token at a time. A prompt then costs as much as if it
had been generated.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from offramp_export.model.signature import TensorSpec


def looped(model: ir.Model, specs: Sequence[TensorSpec], leading: int) -> None:
    """The inputs are the tokens, the mask, any positions, the cache and then the weights."""
    body, outside, inside = model.graph, ir.tape.Tape(), ir.tape.Tape()
    single, weights = body.inputs[: len(specs)], body.inputs[len(specs) :]
    logits, *present = body.outputs
    body.inputs.clear()
    body.outputs.clear()
    whole = [
        ir.Value(name=f"whole/{spec.name}", type=value.type, shape=ir.Shape(spec.shape))
        for spec, value in zip(specs, single, strict=True)
    ]
    (tokens, mask, *places), past = whole[:leading], whole[leading:]

    def numbers(tape: ir.tape.Tape, *values: int) -> ir.Value:
        return tape.op("Constant", [], {"value_ints": values})

    index, goes_on = (
        ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([]))
        for name, dtype in (("index", ir.DataType.INT64), ("goes_on", ir.DataType.BOOL))
    )
    length = outside.op("Shape", [tokens], {"start": 1, "end": 2})
    before = outside.op("Sub", [outside.op("Shape", [mask], {"start": 1}), length])
    start = inside.op("Unsqueeze", [index, numbers(inside, 0)])
    end = inside.op("Add", [start, numbers(inside, 1)])
    for value, (source, first, last, axis) in zip(
        single,
        [
            (tokens, start, end, 1),
            (mask, numbers(inside, 0), inside.op("Add", [before, end]), 1),
            *((each, start, end, -1) for each in places),
        ],
        strict=False,
    ):
        piece = inside.op("Slice", [source, first, last, numbers(inside, axis)])
        piece.type, piece.shape = value.type, value.shape
        value.replace_all_uses_with(piece)
    again = inside.op("Identity", [goes_on])
    again.type, again.shape = goes_on.type, goes_on.shape
    body.insert_before(body[0], inside.nodes)
    for value in present:
        value.shape = None  # It would contradict the shape of the first iteration's input.
    body.inputs.extend([index, goes_on, *single[leading:]])
    body.outputs.extend([again, *present, logits])

    count = outside.op("Squeeze", [length])
    always = outside.op("Constant", [], {"value": ir.tensor(True)})
    *kept, stacked = outside.op_multi_out(
        "Loop", [count, always, *past], {"body": body}, num_outputs=len(past) + 1
    )
    by_position = outside.op("Squeeze", [stacked, numbers(outside, 2)])
    outputs = [outside.op("Transpose", [by_position], {"perm": [1, 0, 2]}), *kept]
    model.graph = ir.Graph(
        [*whole, *weights],
        outputs,
        nodes=outside.nodes,
        opset_imports=body.opset_imports,
        name="by_token",
    )
