"""A model whose graphs point at its stored weights, through a server and without one."""

import importlib
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import transformers

import offramp
from tests.client.models import succeeded
from tests.export.generate.models import TOKENS, greedy, prompt, served

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

FORMATS = ["onnx", "onnx-generate"]
SECOND_NAME = "onnx/model.onnx_data"


class Llama(transformers.LlamaForCausalLM):
    def __setstate__(self, state):
        """In the job's process, a megabyte becomes all that an ONNX file holds."""
        super().__setstate__(state)
        for name in ("model.tensors", "formats.onnx.graph"):
            importlib.import_module(f"offramp_export.{name}").PROTOBUF_LIMIT = 2**20


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **TOKENS)
    return Llama(config).bfloat16().eval()


def assert_whole(folder, model, artifacts):
    given = prompt(model)
    assert served(folder, given, 4) == greedy(model.float(), given, 4)
    assert artifacts[SECOND_NAME] == artifacts["weights.safetensors"]
    assert artifacts["model.onnx"].size < 300_000
    onnx.load(folder / "model.onnx")


def test_a_server_stores_the_weights_once(client, run_name, tmp_path):
    with offramp.Exporter(run=run_name) as exporter:
        job = succeeded(exporter.submit(model := llama(), prompt(model), formats=FORMATS))
    status = job.status()

    assert status.proof == "trainer"
    assert_whole(job.download(tmp_path), model, status.artifacts)
    assert Path(status.location, SECOND_NAME).samefile(Path(status.location, "weights.safetensors"))

    command = ["download", job.id, tmp_path / "triton", "--layout", "triton"]
    subprocess.run([sys.executable, "-m", "offramp", *command], check=True)
    onnxruntime.InferenceSession(tmp_path / "triton" / run_name / "1/model.onnx")


def test_an_export_without_a_server_has_the_same_files(tmp_path):
    status = offramp.export(model := llama(), prompt(model), folder=tmp_path, formats=FORMATS)

    assert_whole(tmp_path, model, status.artifacts)


def test_a_bucket_stores_them_once_too(start_server, minio, tmp_path):
    bucket, model = minio.new_bucket(), llama()
    model.register_buffer("table", torch.rand(2**23))
    server = start_server(env=bucket)
    with offramp.Exporter(server.address, run="run", token=server.token) as exporter:
        job = succeeded(exporter.submit(model, prompt(model), formats=FORMATS))
    server.stop()
    # Another database finds the export in the bucket.
    server = start_server(env=bucket)
    job = offramp.Client(server.address, token=server.token).job(job.id)

    assert_whole(job.download(tmp_path), model, job.status().artifacts)
    assert torch.equal(job.state_dict()["table"], model.table)
    name = bucket["OFFRAMP_STORAGE_URL"].split("/")[2]
    objects = minio.client().list_objects(bucket_name=name, prefix="exports/runs/", recursive=True)
    assert sum(each.size for each in objects) < 1.05 * job.status().artifacts[SECOND_NAME].size
