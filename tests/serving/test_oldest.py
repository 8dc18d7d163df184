"""Each file runs in the very onnxruntime that its manifest names."""

import subprocess
import sys

import pytest
import torch
import uv
from torch import nn

from tests.export.generate.models import exported, tiny
from tests.export.harness import export

pytestmark = [pytest.mark.serving, pytest.mark.timeout(1200)]

RUN = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
size = lambda n: n if isinstance(n, int) else 0 if n.startswith("past") else 2
kind = lambda port: "int64" if "int64" in port.type else "float32"
feed = {p.name: numpy.ones([size(n) for n in p.shape], kind(p)) for p in session.get_inputs()}
assert numpy.isfinite(session.run(None, feed)[0]).all()
"""


def test_the_oldest_runtime_runs_each_file(tmp_path):
    reduced, x = ("onnx-fp16", "onnx-int8", "onnx-int4"), torch.randn(2, 3, 8, 8)
    net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GELU(), nn.Flatten(), nn.Linear(256, 32))
    outcomes = [
        export(tmp_path, net, x, formats=("onnx", *reduced)),
        export(tmp_path, net, x, opset=23),
        exported(tmp_path, tiny("Llama", initializer_range=0.05), *reduced),
        exported(tmp_path, tiny("GPT-2")),
    ]
    failed = []
    for outcome in outcomes:
        assert outcome.report.failure is None
        for entry in outcome.report.manifest.formats.values():
            folder = tmp_path / entry.oldest_onnxruntime
            if not folder.exists():
                install = [uv.find_uv_bin(), "pip", "install", "--python", sys.executable]
                wanted = f"onnxruntime=={entry.oldest_onnxruntime}.*", "numpy<2"
                subprocess.run([*install, "--quiet", "--target", folder, *wanted], check=True)
            command = [sys.executable, "-c", RUN, outcome.workspace.output / entry.file]
            ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            print(entry.file, entry.route, folder.name)
            failed += [(entry.file, folder.name, ran.stderr[-300:])] if ran.returncode else []
    assert not failed
