"""The made-up calls of `offramp verify` are evidence too."""

import pytest
import torch
from torch import nn

from offramp_export.formats.onnx import float32
from tests.export.harness import export


@pytest.mark.parametrize("factor", [1.02, -1, 100, torch.nan])
def test_a_file_that_is_wrong_only_on_a_made_up_input_is_refused(tmp_path, monkeypatch, factor):
    describe = float32.Onnx.describe

    def after_validation(format, entry, run):
        return describe(format, entry, lambda inputs: tuple(factor * each for each in run(inputs)))

    monkeypatch.setattr(float32.Onnx, "describe", after_validation)
    outcome = export(tmp_path, nn.Linear(4, 3), torch.randn(2, 4))

    assert (outcome.code, outcome.report.artifacts) == ("mismatch", ())
    assert "a made-up input" in outcome.message
