"""Popular models export from their own packages with one line, and are right at another size."""

import json

import onnxruntime
import pytest
import torch

from offramp import Exporter, JobState
from offramp.snapshot.nesting import leaves
from tests.export.harness import eager, tensors_of
from tests.zoo import models

pytestmark = [pytest.mark.zoo, pytest.mark.timeout(1200), pytest.mark.filterwarnings("ignore")]

NAMES = ["faster_rcnn", "ssdlite", "mask_rcnn", "gat", "gat_on_data", "mixtral", "fastai_learner"]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_exports_and_is_right_at_another_size(server, run_name, tmp_path, name):
    torch.manual_seed(0)
    sample = getattr(models, name)()
    with Exporter(server.address, token=server.token, run=run_name) as exporter:
        job = exporter.submit(sample.model, sample.example, dynamic_axes=sample.axes)
    status = job.wait(1100)
    assert status.state is JobState.SUCCEEDED, status
    # The R-CNNs skip a reshape when there is no proposal at all.
    stated = ["selects nothing at all" in w for w in status.warnings if "meets ties" not in w]
    assert stated == [True] * ("rcnn" in name), status.warnings

    folder = job.download(tmp_path / "export")
    inputs = [tensor for _, tensor in leaves(sample.other)]
    names = [port["name"] for port in json.loads(job.read("manifest.json"))["inputs"]]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    answers = {
        "onnx": list(map(torch.from_numpy, session.run(None, feed))),
        "torchscript": tensors_of(torch.jit.load(folder / "model.pt")(*inputs)),
    }
    expected = eager(sample.model, *sample.other)
    assert all(tensor.numel() for tensor in expected)
    torch.testing.assert_close(answers, dict.fromkeys(answers, expected), atol=1e-3, rtol=1e-3)
