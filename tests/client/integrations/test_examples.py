"""Each example ends by comparing its downloaded ONNX file with the model that it trained."""

import io
import json
import re
import sys

import onnx
import torch

from offramp import JobState
from tests.client.integrations.launch import EXAMPLES, run, torchrun
from tests.support import program

MATCHES = "matches the trained model"


def succeeded(client, name):
    statuses = list(client.statuses(name))
    assert {status.state for status in statuses} == {JobState.SUCCEEDED}
    return statuses


def test_lightning_exports_each_improvement_from_two_devices(server, client, tmp_path):
    assert MATCHES in run([sys.executable, EXAMPLES / "lightning_best.py"], server, tmp_path)
    statuses = succeeded(client, "lightning-best")
    assert [status.step for status in statuses] == [4, 8, 12]
    assert re.fullmatch(r"epoch=2-loss=0\.\d{3}-acc=\d\.\d{2}", statuses[-1].name)
    assert [status.graph_reused for status in statuses] == [False, True, True]
    traced = torch.jit.load(io.BytesIO(client.best("lightning-best").read("model.pt")))
    assert traced(torch.zeros(5, 8)).shape == (5, 2)


def test_lightning_saves_every_few_steps_under_ddp_spawn(server, client, tmp_path):
    assert MATCHES in run([sys.executable, EXAMPLES / "lightning_periodic.py"], server, tmp_path)
    assert [status.step for status in succeeded(client, "lightning-periodic")] == [5, 10]


def test_t5_comes_back_whole_from_fsdp(server, client, tmp_path):
    assert MATCHES in run([sys.executable, EXAMPLES / "lightning_fsdp_t5.py"], server, tmp_path)
    assert client.latest("t5-fsdp").state_dict()["shared.weight"].shape == (64, 16)


def test_the_parent_of_spawned_ranks_gets_the_model_without_close(server, client, tmp_path):
    assert MATCHES in run([sys.executable, EXAMPLES / "ddp_spawn.py"], server, tmp_path)
    assert [status.step for status in succeeded(client, "ddp-spawn")] == [0, 1, 2]


def test_one_rank_sends_under_mpiexec(server, client, tmp_path):
    command = [program("mpiexec"), "-n", 2, sys.executable, EXAMPLES / "mpi_epochs.py"]
    assert MATCHES in run(command, server, tmp_path)
    assert [status.step for status in succeeded(client, "mpi")] == [0, 1, 2]


def test_trainer_exports_lora_merged(server, client, tmp_path):
    assert MATCHES in run([*torchrun(2), EXAMPLES / "trainer_lora.py"], server, tmp_path)
    assert [status.step for status in succeeded(client, "trainer-lora")] == [2, 4]
    job = client.best("trainer-lora")
    graph = onnx.load_from_string(job.read("model.onnx")).graph
    assert not [tensor.name for tensor in graph.initializer if "lora" in tensor.name]
    assert "eval_loss" in json.loads(job.read("manifest.json"))["metrics"]
