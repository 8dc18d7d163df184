"""Checkpoints as people really have them."""

import argparse
import dataclasses
import hashlib
import json
import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from offramp import Client, SnapshotError
from offramp.checkpoints import reading
from tests.client.cli.test_cli import offramp
from tests.client.models import run_onnx, run_torchscript

MODEL = nn.Linear(4, 3)
STATE = MODEL.state_dict()
FACTORY = ["--architecture", "torch.nn:Linear", "--arguments", '{"in_features":4,"out_features":3}']


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


def optimizer_state():
    return {"state": {0: {"exp_avg": torch.ones(3, 4), "step": torch.tensor(1)}}}


def save_distributed(contents, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(contents, checkpoint_id=path, no_dist=True)


def save_lightning(path):
    from lightning.fabric.utilities.data import AttributeDict

    hparams = AttributeDict(data=Path("/data"), best=np.float64(1), optimizer=torch.optim.Adam)
    contents = {
        "state_dict": prefixed("model._orig_mod."),
        "optimizer_states": [optimizer_state()],
        "callbacks": {"ModelCheckpoint": {"best_k_models": {"a.ckpt": torch.tensor(0.1)}}},
        "hyper_parameters": hparams,
    }
    torch.save(contents, path)


WRITERS = {
    "top.pt": lambda path: torch.save(STATE, path),
    "legacy.pth": lambda path: torch.save(STATE, path, _use_new_zipfile_serialization=False),
    "ddp.bin": lambda path: torch.save(prefixed("module."), path),
    "nested.pt": lambda path: torch.save(
        {
            "model": prefixed("_orig_mod."),
            "optimizer": optimizer_state(),
            "args": argparse.Namespace(lr=0.1),
            "best": {"loss": torch.tensor(0.5)},
        },
        path,
    ),
    "lightning.ckpt": save_lightning,
    "model.safetensors": lambda path: safetensors.torch.save_file(prefixed("model."), path),
    "misnamed.bin": lambda path: safetensors.torch.save_file(STATE, path),
    "distributed": lambda path: save_distributed(
        {"app": {"model": STATE, "optim": optimizer_state()}, "epoch": 3}, path
    ),
    "distributed-flat": lambda path: save_distributed(STATE, path),
}


def test_every_kind_of_file_gives_the_same_artifacts(client, run_name, tmp_path):
    digests = {}
    for name, write in WRITERS.items():
        write(tmp_path / name)
        words = ["--run", run_name, *FACTORY, "--input", "input=[batch=2,4]", "--format", "onnx"]
        status = json.loads(offramp("push", tmp_path / name, *words, "--json"))
        graph = onnx.load_from_string(client.job(status["id"]).read("model.onnx")).graph
        digests[name] = (
            hashlib.sha256(graph.SerializeToString()).hexdigest(),
            status["artifacts"]["weights.safetensors"]["sha256"],
        )
    assert len(set(digests.values())) == 1, digests
    x = torch.randn(5, 4)
    torch.testing.assert_close(run_onnx(client.latest(run_name), input=x), MODEL(x))


def push_with_a_loss(folder, run, *words):
    state = prefixed("model.") | {"criterion.weight": torch.ones(3)}
    torch.save({"state_dict": state}, folder / "last.ckpt")
    words += "--run", run, "--input", "input=[2,4]", "--format", "torchscript"
    return offramp("push", folder / "last.ckpt", *words)


def test_a_loss_beside_the_model_is_left_out(client, run_name, tmp_path):
    assert "Leaving out criterion.weight" in push_with_a_loss(tmp_path, run_name, *FACTORY)
    job, x = client.latest(run_name), torch.randn(2, 4)
    torch.testing.assert_close(job.state_dict(), STATE)
    torch.testing.assert_close(run_torchscript(job, x), MODEL(x))


def test_the_loss_is_sent_after_all_if_the_architecture_has_it(start_server, tmp_path):
    env = {"PYTHONPATH": Path(__file__).parent}
    server = start_server("--allowed-factories", "training:*", env=env)
    where = "--address", server.address, "--token", server.token
    push_with_a_loss(tmp_path, "run", "--architecture", "training:Training", *where)
    (job,) = Client(server.address, token=server.token).jobs("run")
    assert "criterion.weight" in job.state_dict()
    x = torch.randn(2, 4)
    torch.testing.assert_close(run_torchscript(job, x), MODEL(x))


def test_a_sharded_transformers_folder_needs_only_an_example(client, run_name, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)).eval()
    model.save_pretrained(tmp_path / "gpt", max_shard_size="2KB")
    ids = torch.randint(20, (3, 7))
    safetensors.torch.save_file({"input_ids": ids[:2].clone()}, tmp_path / "example")
    words = ["--run", run_name, "--example", tmp_path / "example", "--dynamic-axes", "batch"]
    offramp("push", tmp_path / "gpt", *words, "--format", "onnx")
    torch.testing.assert_close(run_onnx(client.latest(run_name), input_ids=ids), model(ids).logits)

    next((tmp_path / "gpt").glob("model-00002*")).unlink()
    assert "model-00002" in offramp("push", tmp_path / "gpt", *words, code=1)


class Touch:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


def cut(write):
    def write_half(path):
        write(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])

    return write_half


def unsafe_metadata(path):
    save_distributed(STATE, path)
    (path / ".metadata").write_bytes(pickle.dumps(Touch(path.with_name("touched"))))


def missing_shard(path):
    save_distributed(STATE, path)
    next(path.glob("*.distcp")).unlink()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (Path.touch, "is empty"),
        (Path.mkdir, "neither a Transformers folder"),
        (lambda path: path.write_text("<html>404</html>"), "neither a safetensors file"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (cut(WRITERS["top.pt"]), "truncated"),
        (cut(WRITERS["legacy.pth"]), "truncated"),
        (cut(WRITERS["misnamed.bin"]), "truncated"),
        (missing_shard, "incomplete"),
        (lambda path: torch.save({"state_dict": {}}, path), "empty state dict"),
        (lambda path: torch.save({"epoch": 1}, path), "no weights"),
        (lambda path: torch.save({"model": STATE, "ema": STATE}, path), "ambiguous.*model, ema"),
        (lambda path: torch.save(MODEL, path), "whole model"),
        (lambda path: torch.jit.script(MODEL).save(path), "TorchScript"),
        (lambda path: torch.save({"model": STATE, "cfg": Settings()}, path), "--ignore-objects"),
        (lambda path: torch.save([Touch(path.with_name("touched"))], path), "unsafe.*open"),
        (unsafe_metadata, "unsafe.*open"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(write, message, tmp_path):
    write(tmp_path / "checkpoint")
    with pytest.raises(SnapshotError, match=message):
        reading.read(tmp_path / "checkpoint")
    assert not (tmp_path / "touched").exists()


def test_the_flags_that_those_messages_name_work(tmp_path):
    objects = [Settings(), Touch(tmp_path / "touched")]
    contents = {"model": {"w": torch.ones(1)}, "ema": STATE, "objects": objects, "step": 12}
    torch.save(contents, tmp_path / "file")
    checkpoint = reading.read(tmp_path / "file", key="ema", ignore_objects=True)
    torch.testing.assert_close(checkpoint.state_dict, STATE)
    assert checkpoint.step == 12
    assert not (tmp_path / "touched").exists()
