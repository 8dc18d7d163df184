"""`topk` among scores that lie closer together than two runtimes agree."""

import pytest
import torch
from torch import nn

from offramp_export.formats.onnx import convert
from offramp_export.formats.onnx.translations import TRANSLATIONS
from offramp_export.formats.onnx.translations.nodes import op
from offramp_export.reference.compare import Tolerance
from offramp_export.reference.ties import FollowedTies
from tests.export.harness import export

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


class Proposals(nn.Module):
    """As a detector picks its queries. Softmax rounds otherwise in each runtime."""

    def __init__(self):
        super().__init__()
        self.anchors = nn.Buffer(torch.randn(2000, 4))

    def forward(self, x):
        scores = (x * 1e-6).softmax(-1)[..., 0]
        return self.anchors[scores.topk(300).indices]


def test_a_file_may_order_nearly_equal_scores_otherwise(tmp_path):
    outcome = export(tmp_path, Proposals(), torch.randn(2, 2000, 50))

    assert "the example" in outcome.entry()["rounding_sensitive_probes"]
    assert "topk (test_ties.py:" in outcome.report.warnings[0]


class Best(nn.Module):
    def forward(self, x):
        return x.topk(3).indices


def test_a_file_that_picks_other_scores_is_refused(tmp_path, monkeypatch):
    def lowest(x, k, *_, **__):
        return op.TopK(x, [k], largest=0)

    monkeypatch.setattr(convert, "ROUTES", {"dynamo": convert.ROUTES["dynamo"]})
    monkeypatch.setitem(TRANSLATIONS, "aten::topk", lowest)

    assert export(tmp_path, Best(), torch.randn(2, 9)).code == "mismatch"


@pytest.mark.parametrize(
    ("picked", "expected"),
    [
        ([2, 0], [2, 0]),
        ([0, 0], [0, 2]),
        ([0, 1], [0, 2]),
        ([0, 7], [0, 2]),
        ([2, 0, 1], [0, 2]),
    ],
    ids=["a near tie", "one twice", "a lower score", "past the end", "another shape"],
)
def test_only_picks_that_are_right_within_the_tolerance_are_followed(picked, expected):
    with FollowedTies([torch.tensor(picked)], Tolerance(1e-4)):
        assert torch.tensor([1.00001, 0.99, 1.0]).topk(2).indices.tolist() == expected
