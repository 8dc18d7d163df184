"""A few architectures of the sweep, and the sweep's own machinery."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

from tests.architectures import judging, report
from tests.architectures.catalogue import Built
from tests.architectures.judging import Result
from tests.architectures.sweep import Record, Records

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]


def swept(folder, *arguments):
    command = [sys.executable, "-m", "tests.architectures", "--records", folder, "--processes", "1"]
    run = subprocess.run(
        [*command, *arguments], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return Records(folder)


def test_a_seeded_sample_is_right_and_a_second_sweep_resumes(tmp_path):
    arguments = "transformers/*", "--sample", "2", "--seed", "0"
    records = swept(tmp_path, *arguments, "--only", "offramp")
    names = [f"transformers/{path.stem}" for path in tmp_path.glob("*/*.json")]
    before = [records[name].offramp for name in names]
    swept(tmp_path, *arguments, "--only", "offramp", "--page", tmp_path / "page.md")

    assert [result.outcome for result in before] == ["right", "right"]
    assert [records[name].offramp for name in names] == before
    assert all(
        f"| `{name.partition('/')[2]}` |" in (tmp_path / "page.md").read_text() for name in names
    )


@pytest.mark.parametrize("kind", ["mamba", "switch_transformers"])
def test_recurrence_and_routing_keep_batch_and_length(tmp_path, kind):
    name = f"transformers/{kind}"
    result = swept(tmp_path, name, "--only", "offramp")[name].offramp

    assert (result.outcome, result.takes) == ("right", ["batch", "length"])


class Scales(nn.Module):
    def forward(self, x):
        return x * (2 if x.shape[1] > 100 else 1) + 1


def test_the_judge_finds_a_file_that_is_wrong_at_another_length(tmp_path):
    built = Built(Scales(), lambda size: {"x": torch.randn(size.batch, size.length)})
    result = judging.stock(built, tmp_path)

    assert onnx.load(tmp_path / "stock.onnx").graph.node
    assert (result.outcome, "length=150" in result.detail) == ("wrong", True)


def test_a_wrong_file_or_a_refusal_of_what_stock_delivers_is_a_fault():
    def record(ours, theirs):
        return Record(f"timm/{ours}-{theirs}", offramp=Result(ours), stock=Result(theirs))

    pairs = ("wrong", "wrong"), ("refused", "right"), ("refused", "wrong"), ("right", "refused")
    assert len(report.faults([record(*pair) for pair in pairs])) == 2


def test_a_sweep_can_go_on_from_its_page():
    ours, theirs = Result("right", "", 4, ["batch", "length"]), Result("refused", "", 9)
    records = [
        Record("transformers/a-b", "", ("input_ids", "attention_mask"), ours, theirs),
        Record("transformers/c", "The table says so."),
        Record("timm/d", "", ("x",), Result("narrow", "", 31)),
    ]

    assert list(report.records_in(report.page(records))) == records
