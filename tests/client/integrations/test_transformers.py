import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments, default_data_collator

from offramp import Exporter
from offramp.transformers import ExportCallback
from tests.client.models import run_onnx, succeeded, tiny
from tests.client.test_bundles import word_tokenizer

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
ROWS = [{"x": row, "labels": row[:2]} for row in X]


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 2))

    def forward(self, x, labels=None):
        out = self.net(x)
        return (
            {"out": out} if labels is None else {"loss": (out - labels).square().mean(), "out": out}
        )


def train(folder, *callbacks, scores=(), resume=None, evaluation=ROWS, **arguments):
    scripted = iter(scores)
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", **arguments}
    arguments |= {"logging_steps": 1, "use_cpu": True}
    trainer = Trainer(
        Regressor(),
        TrainingArguments(folder, disable_tqdm=True, learning_rate=0.05, **arguments),
        train_dataset=ROWS,
        eval_dataset=evaluation,
        compute_metrics=lambda _: {"score": next(scripted, -1)},
        callbacks=list(callbacks),
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.evaluate()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def steps(client, name):
    return [status.step for status in client.statuses(name)]


def test_training_is_unchanged_and_the_best_score_survives_a_resume(client, run_name, tmp_path):
    def callback():
        return ExportCallback(run=run_name, monitor="eval_score", only_improved=True, formats=())

    plain = train(tmp_path / "plain", num_train_epochs=2)
    assert train(tmp_path, callback(), scores=[3, 2], num_train_epochs=2) == plain
    train(tmp_path, callback(), scores=[2.5, 1], num_train_epochs=4, resume=True)
    assert steps(client, run_name) == [2, 4, 8]


def test_the_model_that_a_resumed_trainer_ends_with_keeps_its_export(client, run_name, tmp_path):
    def run(scores, **more):
        callback = ExportCallback(run=run_name, monitor="eval_score", keep_best=1, formats=())
        best = {"metric_for_best_model": "score", "load_best_model_at_end": True}
        train(tmp_path, callback, scores=scores, num_train_epochs=4, **best, **more)
        client.latest(run_name, wait=60)

    run([1, 9, 2, 3])
    run([5, 4, 3], resume=str(tmp_path / "checkpoint-2"))
    kept = [(status.step, status.metrics["eval_score"]) for status in client.statuses(run_name)]
    assert kept == [(4, 9), (8, 3), (4, 5), (8, 3)]


def test_it_exports_by_epoch_or_by_step_without_evaluation(client, run_name, tmp_path):
    by_epoch = ExportCallback(run=run_name, every_n_epochs=2, name="epoch {epoch}", formats=())
    by_step = ExportCallback(run=f"{run_name}-steps", every_n_train_steps=3, formats=())
    train(tmp_path, by_epoch, by_step, eval_strategy="no", num_train_epochs=4)
    assert [(s.step, s.name) for s in client.statuses(run_name)] == [(4, "epoch 1"), (8, "epoch 3")]
    assert steps(client, f"{run_name}-steps") == [3, 6]


def test_with_several_evaluation_sets_it_waits_for_the_monitored_one(client, run_name, tmp_path):
    callback = ExportCallback(run=run_name, monitor="eval_b_score", formats=())
    sets = {"a": ROWS, "b": ROWS, "c": ROWS}
    train(tmp_path, callback, scores=range(9), evaluation=sets, num_train_epochs=2)
    assert [s.metrics["eval_b_score"] for s in client.statuses(run_name)] == [1, 4]


def test_a_model_that_accelerate_prepared_needs_no_unwrapping(run_name):
    original = tiny()
    expected = original(X)
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(original)
    with Exporter(run=run_name) as exporter:
        job = succeeded(exporter.submit(model, X, formats=["onnx"]))
    torch.testing.assert_close(run_onnx(job, input=X), expected)
    assert not torch.equal(model(X), expected), "the live model still autocasts"


def test_the_trainers_tokenizer_is_published(client, run_name, tmp_path):
    arguments = TrainingArguments(tmp_path, num_train_epochs=1, use_cpu=True, disable_tqdm=True)
    Trainer(
        Regressor(),
        arguments,
        default_data_collator,
        ROWS,
        processing_class=word_tokenizer(),
        callbacks=[ExportCallback(run=run_name, formats=["onnx"], example_inputs=(X,))],
    ).train()

    assert "tokenizer.json" in client.latest(run_name, wait=200).status().artifacts


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"keep_last": 1}, [2]),
        ({"every_n_epochs": 2}, [4, 2]),
        ({"keep_best": 1, "monitor": "eval_score"}, [2, 6]),
        ({}, [2, 4, 6]),
    ],
)
def test_the_best_model_that_the_trainer_ends_with_has_an_export(
    client, run_name, tmp_path, options, kept
):
    callback = ExportCallback(run=run_name, formats=(), **options)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    train(tmp_path, callback, scores=[0.9, 0.1, 0.5], num_train_epochs=3, **best)
    for job in callback.jobs:
        succeeded(job)

    statuses = [status for status in client.statuses(run_name) if status.artifacts]
    assert [status.step for status in statuses] == kept
    (ours,) = (client.job(status.id).state_dict() for status in statuses if status.step == 2)
    torch.testing.assert_close(ours, load_file(tmp_path / "checkpoint-2/model.safetensors"))


class Replicated(torch.nn.DataParallel):
    """It does with two replicas on the CPU what DataParallel does on two GPUs."""

    def forward(self, **batch):
        def replica(module):
            made = module._replicate_for_data_parallel()
            made._modules = {name: replica(child) for name, child in module._modules.items()}
            vars(made).update(module._parameters)
            return made

        def run(half, grad=torch.is_grad_enabled()):  # noqa: B008
            with torch.set_grad_enabled(grad):
                return replica(self.module)(**{n: t.chunk(2)[half] for n, t in batch.items()})

        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(run, (0, 1))
        loss = (first["loss"] + second["loss"]) / 2
        return {"loss": loss, "out": torch.cat([first["out"], second["out"]])}


def test_the_calls_of_data_parallels_replicas_are_recorded(run_name, tmp_path, monkeypatch):
    def wrap(self, model, *args, **kwargs):
        return model if isinstance(model, Replicated) else Replicated(model)

    monkeypatch.setattr(Trainer, "_wrap_model", wrap)
    callback = ExportCallback(run=run_name, formats=["onnx"], run_example=False, require_proof=True)
    train(tmp_path, callback, num_train_epochs=1)

    assert succeeded(callback.jobs[0]).status().proof == "trainer"


def test_the_callback_takes_parts(run_name, tmp_path):
    callback = ExportCallback(run=run_name, formats=["onnx"], parts={"a": "net", "b": "net.1"})
    train(tmp_path, callback, num_train_epochs=2)

    status = succeeded(callback.jobs[1]).status()
    assert (status.proof, status.graph_reused) == ("trainer", True)
    assert {"a/model.onnx", "b/model.onnx"} < status.artifacts.keys()


def test_with_an_example_no_batch_of_a_part_is_recorded(run_name, tmp_path):
    example = {"x": torch.zeros(1, 4)}
    callback = ExportCallback(
        run=run_name, example_inputs=example, formats=["onnx"], parts={"a": "net"}
    )
    train(tmp_path, callback, num_train_epochs=1)

    manifest = json.loads(succeeded(callback.jobs[0]).read("manifest.json"))
    assert (manifest["proof"], list(manifest["trainer_outputs"])) == ("trainer", ["the example"])
