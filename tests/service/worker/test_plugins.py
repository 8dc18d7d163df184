"""Formats from other packages. One is the example of docs/reference/formats.md, as written."""

import json
import re
import zipfile
from pathlib import Path

import pytest
import torch

from offramp import Exporter
from tests.client.models import succeeded, tiny
from tests.support.wheels import wheel

X = torch.linspace(-1, 1, 8).view(2, 4)
GUIDE = (Path(__file__).parents[3] / "docs/reference/formats.md").read_text()
WRONG = """

class Doubled(Ort):
    def load(self, path):
        run = super().load(path)
        return lambda inputs: tuple(2 * output for output in run(inputs))
"""
POINTS = "[offramp.formats]\nort = lab_formats:Ort\ndoubled = lab_formats:Doubled\n"


def test_another_package_gets_validation_publishing_and_routing(start_server, tmp_path):
    (example,) = re.findall(r"```python\n(import .*?)```", GUIDE, re.DOTALL)
    files = {"lab_formats.py": example + WRONG, "lab_formats-1.dist-info/entry_points.txt": POINTS}
    zipfile.ZipFile(wheel(tmp_path, "lab-formats", "1", files)).extractall(tmp_path / "site")
    server = start_server(env={"PYTHONPATH": tmp_path / "site"})

    with Exporter(server.address, run="lab", token=server.token) as exporter:
        good, wrong, unknown = (
            exporter.submit(tiny(), X, dynamic_axes="batch", formats=[name])
            for name in ("ort", "doubled", "orts")
        )

    assert set(succeeded(good).status().artifacts) == {
        "mobile/model.ort",
        "weights.safetensors",
        "manifest.json",
    }
    assert json.loads(good.read("manifest.json"))["formats"]["ort"]["probes"] > 5
    assert wrong.wait().error.code == "mismatch"
    assert "Did you mean 'ort'?" in unknown.wait().error.message


@pytest.mark.filterwarnings("ignore")
def test_openvino_computes_in_float32_what_the_model_does(server, run_name, tmp_path):
    from offramp_openvino import openvino

    model = torch.nn.Sequential(tiny(), torch.nn.GELU())
    with Exporter(server.address, run=run_name, token=server.token) as exporter:
        job = exporter.submit(model, X, dynamic_axes="batch", formats=["openvino"])
    path = succeeded(job).download(tmp_path) / "openvino/model.xml"

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    other = torch.randn(7, 4)
    torch.testing.assert_close(torch.from_numpy(compiled(other.numpy())[0]), model(other))
