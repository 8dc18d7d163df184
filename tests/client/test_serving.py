"""From an evaluation to a folder that is served: promotion, following, `verify` and rollback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import offramp
from offramp.cli import triton
from offramp_export import manifest
from tests.client.cli.test_cli import offramp as command
from tests.support import eventually

X = torch.randn(4000, 64, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
RULE = offramp.Promotion("production", metric="accuracy", format="onnx-int8", max_drop=0.02)


def accuracy(outputs, targets):
    return {"accuracy": (outputs["output"].argmax(1) == targets).float().mean()}


def classifier(noise):
    torch.manual_seed(0)
    model = nn.Linear(64, 3, bias=False)
    model.weight.data = torch.eye(3, 64) + noise * torch.randn(3, 64)
    return model


def test_the_folder_follows_the_promotions_and_a_rollback(client, run_name, tmp_path):
    reads, served = [], tmp_path / "served"
    loader = DataLoader(TensorDataset(X, Y), 512, collate_fn=lambda rows: _noted(reads, rows))
    options = {"formats": ["onnx-int8"], "dynamic_axes": "batch", "promote": RULE}
    options["evaluation"] = offramp.Evaluation(loader, accuracy)
    follow = [sys.executable, "-m", "offramp", "download", "--follow", f"{run_name}@production"]
    events = client.events(run_name)

    def serves(job):
        path = served / "manifest.json"
        return eventually(
            lambda: path.exists() and json.loads(path.read_text())["job_id"] == job.id
        )

    with (
        subprocess.Popen([*follow, served]) as follower,
        offramp.Exporter(run=run_name) as exporter,
    ):
        try:
            statuses = []
            for step, noise in enumerate((0.1, 0.01, 0.3)):
                model, chance = classifier(noise), torch.get_rng_state()
                statuses.append(exporter.submit(model, X[:2], step=step, **options).wait())
                assert torch.get_rng_state().equal(chance)
                serves(statuses[min(step, 1)])
            assert "Passed" in command("verify", served)
            command("rollback", f"{run_name}@production", "--reason", "slow")
            serves(statuses[0])
        finally:
            follower.terminate()

    assert [each.decision.moved for each in statuses] == [True, True, False]
    expected = accuracy({"output": classifier(0.01)(X)}, Y)["accuracy"].item()
    assert statuses[1].scores["pytorch"] == {"accuracy": expected}
    assert len(reads) == 8
    assert statuses[0].uploaded_bytes > X.nbytes > 50 * statuses[1].uploaded_bytes
    assert max(each.size for each in statuses[0].artifacts.values()) < X.nbytes / 50
    assert len(list((tmp_path / ".served.versions").iterdir())) == 2
    assert next(e for e in events if e.type == "promotion.declined").job.id == statuses[2].id
    for status in (statuses[0], statuses[0], statuses[1]):  # As a follower that starts again.
        triton.keep_newest(tmp_path / "models", ["model.int8.onnx"], client.job(status.id))
    assert sorted(each.name for each in tmp_path.glob("models/*/[0-9]")) == ["1", "2"]
    assert "onnx-int8 accuracy=" in command("list", run_name)
    assert "That job is better" in command("status", statuses[2].id)
    assert "slow" in command("history", f"{run_name}@production").splitlines()[-1]


def _noted(reads, rows):
    reads.append(len(rows))
    return torch.utils.data.default_collate(rows)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"promote": RULE}, "needs an `evaluation`"),
        ({"promote": RULE, "evaluation": offramp.Evaluation([(X, Y)], accuracy)}, "the formats"),
        ({"evaluation": offramp.Evaluation([X], accuracy)}, "must be a pair"),
        ({"evaluation": offramp.Evaluation(iter([]), accuracy)}, "no batches"),
        ({"evaluation": [(X, Y)]}, "must be an offramp.Evaluation"),
        ({"evaluation": offramp.Evaluation([(X, Y)], accuracy), "formats": ()}, "has none"),
    ],
)
def test_a_mistake_shows_at_submit(options, cause):
    with (
        offramp.Exporter(run="mistakes") as exporter,
        pytest.raises(offramp.UsageError, match=cause),
    ):
        exporter.submit(classifier(0), X, **options)


def test_a_rule_needs_a_direction():
    with pytest.raises(offramp.UsageError, match='mode="min"'):
        offramp.Promotion("production", metric="quality", format="onnx", max_drop=0)


def test_following_never_replaces_a_folder_with_other_files(client, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "does not exist" in command("download", "--follow", "run@best", tmp_path, code=2)


class Detector(nn.Linear):
    """Each call that the job makes finds one box, and the graph cannot promise that."""

    def forward(self, x):
        scores = super().forward(x)
        return scores[scores[:, 0] == scores[:, 0].max()][:1]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, batch = tmp_path_factory.mktemp("exported"), torch.full((5, 64), 1234.5) + X[:5]
    evaluation = offramp.Evaluation([(X[:5], Y[:1])], accuracy)
    options = {"formats": ["onnx"], "dynamic_axes": "batch", "evaluation": evaluation}
    assert offramp.export(Detector(64, 3), batch, folder=folder, **options).scores["onnx"]
    return folder


def test_triton_is_given_the_graphs_own_shapes(exported):
    described = manifest.decode((exported / manifest.NAME).read_bytes(), "")
    (output,) = onnx.load(exported / "model.onnx").graph.output
    dims = [each.dim_value or -1 for each in output.type.tensor_type.shape.dim]
    assert (described.outputs[0].shape, dims) == ([1, 3], [-1, 3])
    assert triton.config("run", described.ports_of("model.onnx")).endswith("dims: [-1, 3]\n}\n")


def test_verify_needs_no_torch_and_knows_nothing_of_the_batch(exported, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    verify = [sys.executable, "-m", "offramp", "verify", exported]
    ran = subprocess.run(verify, env=os.environ | {"PYTHONPATH": tmp_path}, capture_output=True)
    assert (ran.returncode, b"1 file(s) gave PyTorch's answers" in ran.stdout) == (0, True)

    checks = manifest.decode((exported / manifest.NAME).read_bytes(), "").formats["onnx"].checks
    assert [abs(each.feed()["x"]).max() < 10 for each in checks] == [True, True]
    assert checks[0].inputs["x"].shape == (2, 64)
    assert "has no TPU" in command("verify", exported, "--provider", "TPU", code=2)


def _cut(folder):
    Path(folder, "model.onnx").write_bytes(b"")


def _removed(folder):
    Path(folder, "weights.safetensors").unlink()


def _computes_otherwise(folder):
    """As a faulty provider would, behind digests that match."""
    model = onnx.load(folder / "model.onnx")
    weight = max(model.graph.initializer, key=lambda each: len(each.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * 1.02).tobytes()
    onnx.save(model, folder / "model.onnx")
    described = json.loads((folder / manifest.NAME).read_text())
    digest = hashlib.sha256((folder / "model.onnx").read_bytes()).hexdigest()
    described["files"]["model.onnx"]["sha256"] = digest
    (folder / manifest.NAME).write_text(json.dumps(described))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(_cut, "its digest"), (_removed, "absent"), (_computes_otherwise, "Off by")],
)
def test_verify_fails_a_spoiled_folder(exported, tmp_path, spoil, cause):
    spoil(folder := shutil.copytree(exported, tmp_path / "copy"))
    assert cause in command("verify", folder, code=1)
    command("verify", folder, "--file", "model.onnx", code=int(spoil is not _removed))
