"""`offramp.export` and `offramp export`: the same files and checks, with no server."""

import hashlib
import json
import os
import pty
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn

import offramp
from tests.client.models import Broken, succeeded, tiny
from tests.export.generate import models

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.spread]

X = torch.linspace(-1, 1, 12).view(3, 4)


def run_onnx(folder, **inputs):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


def test_one_call_gives_what_a_server_would_and_leaves_the_model_alone(client, run_name, tmp_path):
    model, folder = (
        nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()),
        tmp_path / "a/b",
    )
    options = {"dynamic_axes": "batch", "files": {"labels.txt": b"cat"}, "step": 3}
    before, chance = repr(model.state_dict()), torch.get_rng_state()
    status = offramp.export(model, X, folder=folder, **options)
    assert (repr(model.state_dict()), model.training) == (before, True)
    assert torch.equal(torch.get_rng_state(), chance)
    assert (status.state, status.proof, status.warnings) == ("SUCCEEDED", "trainer", ())
    torch.testing.assert_close(run_onnx(folder, input=X[:2]), model.eval()(X[:2]))
    digests = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in folder.iterdir()}
    assert digests == {name: each.sha256 for name, each in status.artifacts.items()}

    with offramp.Exporter(run=run_name) as exporter:
        job = succeeded(exporter.submit(model, X, **options))
    ours, theirs = map(
        json.loads, ((folder / "manifest.json").read_text(), job.read("manifest.json"))
    )
    assert (ours.keys(), ours["files"].keys()) == (theirs.keys(), theirs["files"].keys())
    for key in ("inputs", "outputs", "axes", "probes", "proof", "step", "calls"):
        assert ours[key] == theirs[key]


def test_a_used_folder_changes_only_with_a_success_and_keeps_what_is_not_an_export(tmp_path):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    offramp.export(tiny(), X, folder=folder, formats=["torchscript"])
    before = {path.name: path.read_bytes() for path in folder.iterdir()}

    with pytest.raises(offramp.ExportFailed, match="the user's own") as failure:
        offramp.export(Broken(), X, folder=folder)
    assert failure.value.status.error.code == "forward_failed"
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before

    assert offramp.export(tiny(), folder=folder, formats=()).proof is None
    names = {path.name for path in folder.iterdir()}
    assert names == {"notes.txt", "weights.safetensors", "manifest.json"}


class Exits(nn.Module):
    trainer = os.getpid()

    def forward(self, x):
        return x if os.getpid() == self.trainer else os._exit(3)


def test_a_crash_is_an_error_and_leaves_nothing(tmp_path):
    with pytest.raises(offramp.ExportFailed, match="status 3"):
        offramp.export(Exits(), X, folder=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_mistakes_are_named_at_once(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(offramp.UsageError, match="which is a file"):
        offramp.export(tiny(), X, folder=tmp_path / "file")
    with pytest.raises(offramp.UsageError, match="example"):
        offramp.export(tiny(), folder=tmp_path)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(offramp.UsageError, match="`export` extra"):
        offramp.export(tiny(), X, folder=tmp_path)


def test_the_command_finds_a_factory_in_the_working_folder_and_shows_progress(tmp_path):
    (tmp_path / "nets.py").write_text("import torch\ndef small(): return torch.nn.Linear(4, 3)")
    torch.save({"state_dict": (model := nn.Linear(4, 3)).state_dict()}, tmp_path / "last.pt")
    flags = ["--architecture", "nets:small", "--input", "input=[batch=2,4]", "--format", "onnx"]
    ours, terminal = pty.openpty()
    command = [sys.executable, "-P", "-m", "offramp", "export", "last.pt", "out", *flags, "--json"]
    env, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=terminal
    ) as process:
        os.close(terminal)
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                shown += os.read(ours, 4096)
        status = json.load(process.stdout)
    assert (process.returncode, status["state"]) == (0, "SUCCEEDED")
    assert b"Exporting: convert" in shown
    torch.testing.assert_close(run_onnx(tmp_path / "out", input=X), model(X))


def test_the_command_makes_a_folder_that_generates(tmp_path):
    (model := models.tiny("Llama", num_hidden_layers=1)).save_pretrained(tmp_path / "saved")
    command = ["export", "saved", "out", "--format", "onnx-generate"]
    subprocess.run([sys.executable, "-m", "offramp", *command], cwd=tmp_path, check=True)
    given = models.prompt(model)
    assert models.served(tmp_path / "out", given, 5) == models.greedy(model, given, 5)
