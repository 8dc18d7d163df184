"""What an export holds besides one graph, through a real server."""

import builtins
import io
import json
from pathlib import Path

import numpy
import onnx
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch import nn

from offramp import Exporter, UsageError
from tests.client.cli.test_cli import offramp
from tests.client.models import run_onnx, succeeded, tiny
from tests.export.generate import models

X = torch.linspace(-1, 1, 8).view(2, 4)
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture
def exporter(client, run_name):
    with Exporter(run=run_name) as exporter:
        yield exporter


def word_tokenizer():
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(99)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), chat_template=TEMPLATE
    )


def manifest(job):
    return json.loads(succeeded(job).read("manifest.json"))


def test_files_come_back_and_are_read_and_sent_again_only_if_they_change(
    exporter, tmp_path, monkeypatch
):
    (tmp_path / "notes/deep").mkdir(parents=True)
    (card := tmp_path / "notes/deep/card.md").write_text("first")
    (tmp_path / "notes/.secret").write_text("hidden")
    (large := tmp_path / "table.bin").write_bytes(torch.randn(250_000).numpy().tobytes())
    tokenizer = word_tokenizer()
    files = [tokenizer, large, {"labels.txt": b"cat\n", "docs": tmp_path / "notes"}]

    first = succeeded(exporter.submit(tiny(), files=files, formats=()))
    folder = first.download(tmp_path / "out")
    assert (folder / "docs/deep/card.md").read_text() == "first"
    assert (folder / "labels.txt").read_text() == "cat\n"
    assert (folder / "table.bin").read_bytes() == large.read_bytes()
    assert not (folder / "docs/.secret").exists()
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
    assert json.loads(first.read("tokenizer_config.json"))["chat_template"] == TEMPLATE

    with monkeypatch.context() as patch:
        for module in (builtins, io):
            patch.setattr(module, "open", lambda path, *_, **__: pytest.fail(f"Opened {path}"))
        second = exporter.submit(tiny(), files=files, formats=())
    assert succeeded(second).status().uploaded_bytes < 10_000 < first.status().uploaded_bytes

    card.write_text("second")
    tokenizer.add_tokens(["<new>"])
    third = succeeded(exporter.submit(tiny(), files=files, formats=()))
    assert third.read("docs/deep/card.md") == b"second"
    assert b"<new>" in third.read("tokenizer.json")


def test_a_copied_file_names_its_job(exporter):
    formats = ["onnx", "onnx-fp16"]
    job = exporter.submit(tiny(), X, step=7, metrics={"loss": 0.5}, formats=formats)
    expected = {"job": job.id, "run": exporter.run, "step": "7", "metrics": '{"loss":0.5}'}

    for name in ("model.onnx", "model.fp16.onnx"):
        found = onnx.load_from_string(succeeded(job).read(name)).metadata_props
        assert {each.key.removeprefix("offramp."): each.value for each in found} == expected


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.decodes = nn.Linear(4, 3), False

    def forward(self, x):
        raw = self.head(x)
        return {"scores": raw.sigmoid() if self.decodes else raw, "debug": {"raw": raw, "x": -x}}


def watched(exporter):
    exporter.watch(model := Detector().eval())
    model(X)
    return model


def test_only_the_named_outputs_are_kept_and_still_proved(exporter):
    model = watched(exporter)
    kept = manifest(exporter.submit(model, outputs=["debug.x", "scores"]))
    assert ([each["name"] for each in kept["outputs"]], kept["proof"]) == (
        ["debug.x", "scores"],
        "trainer",
    )

    error = exporter.submit(model, outputs=["boxes"]).wait().error
    assert (error.code, "scores, debug.raw, debug.x" in error.message) == ("bad_options", True)


def test_prepare_changes_only_the_workers_copy_and_the_proof_says_so(exporter):
    def decoding(model):
        model.decodes = True

    model = watched(exporter)
    job = exporter.submit(model, prepare=decoding, formats=["onnx"])
    assert (manifest(job)["proof"], model.decodes) == ("rebuild", False)
    assert "Before `prepare`, the worker's model matched" in manifest(job)["proof_covers"]
    torch.testing.assert_close(run_onnx(job, x=X), model.head(X).sigmoid())

    job = exporter.submit(model, prepare=lambda model: model, formats=["onnx"])
    assert (manifest(job)["proof"], manifest(job)["graph_reused"]) == ("trainer", False)
    torch.testing.assert_close(run_onnx(job, x=X), model.head(X))

    error = exporter.submit(model, prepare=lambda model: model.neck).wait().error
    assert (error.code, "neck" in error.message) == ("bad_options", True)


def test_a_file_may_not_take_the_place_of_a_graph(exporter):
    files = {"onnx/model.onnx": b"mine"}
    model = models.tiny("GPT-2", n_layer=1)
    status = exporter.submit(model, formats=["onnx-generate"], files=files).wait()

    assert (status.error.code, "onnx/model.onnx" in status.artifacts) == ("bad_options", False)


def test_push_makes_a_folder_that_generates_from_a_transformers_folder(client, run_name, tmp_path):
    for seed in (0, 1):
        model = models.tiny("Llama", seed, num_hidden_layers=1)
        for part in (model, word_tokenizer()):
            part.save_pretrained(tmp_path / "saved")
        offramp("push", tmp_path / "saved", "--run", run_name, "--format", "onnx-generate")

    folder, given = client.latest(run_name).download(tmp_path / "out"), models.prompt(model)
    assert client.latest(run_name).status().graph_reused
    assert models.served(folder, given, 5) == models.greedy(model, given, 5)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


class Table:
    def __init__(self, values):
        self.values = values

    def save_pretrained(self, folder):
        Path(folder, "table.txt").write_text(str([*map(int, self.values)]))


def test_what_is_in_files_is_saved_as_it_is_at_each_step(exporter):
    model = models.tiny("Llama", num_hidden_layers=1)
    tables = {"a": Table(torch.zeros(3)), "b": Table([0] * 500), "c": Table(numpy.zeros(3))}
    for step in (1, 2):
        model.lm_head.weight.data.fill_(step)
        for table in tables.values():
            table.values[-1] = step
        job = succeeded(exporter.submit(model, files=[model, tables], formats=()))
        saved = safetensors.torch.load(job.read("model.safetensors"))
        assert saved["lm_head.weight"].unique().tolist() == [step]
        assert [json.loads(job.read(f"{name}/table.txt"))[-1] for name in tables] == [step] * 3

    with pytest.raises(UsageError, match="its own weights"):
        exporter.submit(model, files=model, state_dict=model.state_dict(), formats=())
