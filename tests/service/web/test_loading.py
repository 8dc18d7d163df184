"""The lines on a job's page, pasted as they stand."""

import html
import re

import pytest
import torch
from torch import nn

from offramp import Axis, Exporter
from tests.export.generate.models import tiny
from tests.export.test_graphless import tuned


def convolution(folder):
    formats = ["onnx", "onnx-fp16", "torchscript", "pt2", "openvino"]
    axes = {"input": {0: "batch", 2: Axis("length", min=40, multiple_of=8)}}
    options = {"args": torch.randn(2, 3, 48), "formats": formats, "dynamic_axes": axes}
    return nn.Conv1d(3, 2, 33), options, formats


def in_parts(folder):
    options = {"args": torch.randn(2, 4), "parts": {"first": "0"}, "formats": ["onnx"]}
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh()), options, ["first/onnx"]


def language_model(folder):
    (base := tiny("Llama", num_hidden_layers=1)).save_pretrained(folder)
    formats = ["huggingface", "adapter", "onnx-generate"]
    return tuned(base.from_pretrained(folder), task_type="CAUSAL_LM"), {"formats": formats}, formats


@pytest.mark.parametrize("build", [convolution, in_parts, language_model])
def test_the_lines_of_every_format_print_a_result(
    site, visit, build, tmp_path, monkeypatch, capsys
):
    (model, options, formats), server = build(tmp_path / "base"), site.server
    with Exporter(server.address, token=server.token, run="pasted") as exporter:
        job = exporter.submit(model, **options)
    assert job.wait().error is None
    page = visit(site.url, server.token).get(f"/jobs/{job.id}").text
    found = dict(re.findall("<summary>(.*?)</summary><pre>(.*?)</pre>", page, re.DOTALL))

    assert found.keys() == {*formats, "weights"}
    monkeypatch.setenv("OFFRAMP_TOKEN", server.token)
    monkeypatch.chdir(tmp_path)
    for name, lines in found.items():
        exec(html.unescape(lines), {})
        assert re.search(r"\[|Linear", capsys.readouterr().out), name
