"""Exports a sample, and judges the file without the pipeline's own comparison."""

from dataclasses import dataclass

import torch

from tests.export.harness import eager, export
from tests.export.operators.samples import awkward_inputs

ANY_OF_EQUAL = ("topk", "kthvalue", "mode")
"""PyTorch does not say which of several equal elements their indices point to."""


@dataclass(frozen=True)
class Result:
    outcome: str
    """`right`, `warned` (it differs on NaN alone, and the job says so), `refused` or `wrong`."""
    detail: str = ""


def judge(sample, folder):
    model = sample.model
    outcome = export(folder, model, *model.example)
    if outcome.code:
        return Result("refused", f"{outcome.code}: {outcome.message}")
    run, verdict = outcome.open(), Result("right", outcome.entry()["route"])
    warned = any("NaN" in warning for warning in outcome.report.warnings)
    compared = slice(1 if sample.name.startswith(ANY_OF_EQUAL) else None)
    for name, inputs in awkward_inputs(model.example):
        try:
            expected = eager(model, *inputs)
        except Exception:
            continue
        try:
            for ours, theirs in zip(run(*inputs)[compared], expected[compared], strict=True):
                _assert_same(ours, theirs, with_nan="NaN" in name)
        except Exception as error:
            if not (warned and "NaN" in name):
                return Result("wrong", f"{name}: {' '.join(str(error).split())[:300]}")
            verdict = Result("warned", verdict.detail)
    return verdict


def _assert_same(ours, theirs, with_nan):
    if not theirs.is_floating_point():
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        return
    if not with_nan and ours.shape == theirs.shape:  # Outside its domain there is no right answer.
        ours = ours.masked_fill(theirs.isnan(), torch.nan)
    finite = theirs[theirs.isfinite()].abs()
    scale = max(float(finite.median()) if len(finite) else 0, 1)
    torch.testing.assert_close(ours, theirs, atol=1e-3 * scale, rtol=1e-3, equal_nan=True)
