"""Exports a sample, and judges the file without the pipeline's own comparison."""

from dataclasses import dataclass

import torch

from tests.export.harness import eager, export
from tests.export.operators.samples import awkward_inputs

ANY_OF_EQUAL = ("topk", "kthvalue", "mode")
"""PyTorch does not say which of several equal elements their indices point to."""
REJECTIONS = {"NaN": "must not hold NaN", "infinite": "must be finite"}


@dataclass(frozen=True)
class Result:
    outcome: str
    """`right`, `refused` or `wrong`."""
    detail: str = ""


def judge(sample, folder):
    model = sample.model
    outcome = export(folder, model, *model.example)
    if outcome.code:
        return Result("refused", f"{outcome.code}: {outcome.message}")
    run = outcome.open()
    compared = slice(1 if sample.name.startswith(ANY_OF_EQUAL) else None)
    for name, inputs in awkward_inputs(model.example):
        try:
            expected = eager(model, *inputs)
        except Exception:
            continue
        if "infinite" in name and any(each.isnan().any() for each in expected):
            continue  # Where an infinity turns into NaN depends on the order of a sum.
        if sample.name.startswith("bucketize") and not inputs[1].equal(model.example[1]):
            continue  # Its boundaries must be sorted.
        try:
            for ours, theirs in zip(run(*inputs)[compared], expected[compared], strict=True):
                _assert_same(ours, theirs, with_nan="NaN" in name)
        except Exception as error:
            if REJECTIONS.get(name.split()[0], "\0") not in str(error):
                return Result("wrong", f"{name}: {' '.join(str(error).split())[:300]}")
    if sample.is_pointwise and (problem := _off_in_the_tails(run, sample)):
        return Result("wrong", problem)
    return Result("right", outcome.entry()["route"])


def _off_in_the_tails(run, sample):
    """Relative to each result itself, since a logarithm or a quotient may follow.

    An activation goes into a sum, and may be off by the last digit of its input or of 1.
    """
    model, is_activation = sample.model, sample.name.startswith("nn.functional.")
    (example,) = model.example
    sizes = torch.tensor([1e-30, 1e-12, 1e-7, 1e-5, 1e-3, 5, 9, 13, 17, 25, 60, 80, 1e3, 1e6])
    for x in torch.cat([sizes, -sizes]):
        inputs = example.new_full(example.shape, x)
        try:
            theirs, exact = (eager(model, each)[0] for each in (inputs, inputs.double()))
        except Exception:
            continue
        if not (theirs.is_floating_point() and theirs.isfinite().all()):
            continue
        ours = run(inputs)[0]
        allowed = 1e-4 * exact.abs() + 8 * (theirs - exact).abs() + 1e-35
        allowed += 1.2e-7 * max(abs(x), 1) * is_activation
        if not ((ours - exact).abs() <= allowed).all():
            return f"at {x:g} it gives {ours.flatten()[0]:g} for {exact.flatten()[0]:g}"
    return ""


def _assert_same(ours, theirs, with_nan):
    if not theirs.is_floating_point():
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        return
    if not with_nan and ours.shape == theirs.shape:  # Outside its domain there is no right answer.
        ours = ours.masked_fill(theirs.isnan(), torch.nan)
    finite = theirs[theirs.isfinite()].abs()
    scale = max(float(finite.median()) if len(finite) else 0, 1)
    torch.testing.assert_close(ours, theirs, atol=1e-3 * scale, rtol=1e-3, equal_nan=True)
