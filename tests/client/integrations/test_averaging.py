"""A callback needs only a run and a metric, and exports the weights that earned that metric."""

import json

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import nn
from transformers import Trainer, TrainingArguments

from offramp import OfframpError, transformers
from offramp.lightning import ExportCallback
from offramp.snapshot import take
from tests.client.integrations.lit import X, loader, trainer
from tests.client.integrations.test_transformers import ROWS, Regressor
from tests.client.models import run_torchscript, succeeded

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]

QUICK = {"formats": ["torchscript"]}


class Plain(lightning.LightningModule):
    def __init__(self, call=lambda self, x: self(x)):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.call = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), call

    def forward(self, x):
        return self.model(x)

    def training_step(self, batch):
        return (self.call(self, batch) - 3).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", (self.call(self, batch) - 3).square().mean(), batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.05)


def assert_earned(job):
    """The published file has the score that the job claims."""
    status = succeeded(job).status()
    score = (run_torchscript(job, X) - 3).square().mean()
    assert float(score) == pytest.approx(status.metrics["val_loss"], rel=1e-4)
    assert status.proof == "trainer"


@pytest.mark.parametrize(
    "call",
    [lambda self, x: self(x), lambda self, x: self.forward(x), lambda self, x: self.model(x)],
    ids=["self", "forward", "model"],
)
def test_the_call_in_validation_step_is_found(run_name, call):
    callback = ExportCallback(run=run_name, monitor="val_loss", **QUICK)
    trainer(callback, max_epochs=1).fit(Plain(call), loader(), loader())

    assert_earned(*callback.jobs)


def test_a_step_that_calls_two_modules_is_a_mistake_before_training(run_name):
    model = Plain(lambda self, x: self.head(self.model(x)))
    model.head = nn.Linear(2, 2)
    with pytest.raises(OfframpError, match="calls model and head, but never Plain"):
        trainer(ExportCallback(run=run_name), max_epochs=1).fit(model, loader(), loader())


@pytest.mark.parametrize("example", [None, X[:2]], ids=["recorded", "written"])
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_an_ema_is_exported_with_its_score_in_any_order_of_callbacks(run_name, order, example):
    options = {"example_inputs": example, "dynamic_axes": "batch", **QUICK}
    callback, model = ExportCallback(run=run_name, monitor="val_loss", **options), Plain()
    callbacks = [callback, EMAWeightAveraging(decay=0.8)][::order]
    trainer(*callbacks, max_epochs=2).fit(model, loader(), loader())

    assert len(callback.jobs) == 2
    for job in callback.jobs:
        assert_earned(job)
    torch.testing.assert_close(callback.jobs[-1].state_dict(), model.state_dict())


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_the_final_average_of_swa_is_exported_too(run_name, order):
    callback, model = ExportCallback(run=run_name, monitor="val_loss", **QUICK), Plain()
    callbacks = [callback, StochasticWeightAveraging(0.05, swa_epoch_start=1)][::order]
    trainer(*callbacks, max_epochs=3).fit(model, loader(), loader())

    *_, validated, final = callback.jobs
    assert_earned(validated)
    assert (succeeded(final).status().metrics, final.status().proof) == ({}, "trainer")
    torch.testing.assert_close(run_torchscript(final, X), model(X))


@pytest.mark.parametrize(("run_example", "proof"), [(True, "trainer"), (False, "rebuild")])
def test_with_an_example_no_batch_leaves_the_node(run_name, monkeypatch, run_example, proof):
    sent, plan = [], take.plan
    monkeypatch.setattr(take, "plan", lambda *args: sent.append(args[0]) or plan(*args))
    example = torch.zeros(4, 4)
    callback = ExportCallback(
        run=run_name, example_inputs=example, run_example=run_example, **QUICK
    )
    trainer(callback, max_epochs=1).fit(Plain(), loader(), loader())

    assert succeeded(*callback.jobs).status().proof == proof
    assert not [tensor for call in sent[0].recorded for tensor in call.tensors]


@pytest.mark.parametrize("evaluation", ["epoch", "no"])
def test_trainer_exports_a_schedule_free_average_without_labels(run_name, tmp_path, evaluation):
    callback = transformers.ExportCallback(run=run_name, **QUICK)
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "use_cpu": True}
    options |= {"learning_rate": 0.1, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path, eval_strategy=evaluation, disable_tqdm=True, **options)
    fitted = Trainer(Regressor(), arguments, None, ROWS, ROWS, callbacks=[callback])
    fitted.train()
    job = succeeded(callback.jobs[-1])

    manifest = json.loads(job.read("manifest.json"))
    assert [port["name"] for port in manifest["inputs"] + manifest["outputs"]] == ["x", "out"]
    assert job.status().proof == "trainer"
    predicted = torch.from_numpy(fitted.predict(ROWS).predictions)
    torch.testing.assert_close(run_torchscript(job, X), predicted)


def test_the_callbacks_overlap_the_copy_with_the_next_step(run_name, tmp_path):
    callbacks = [
        kind(run=run_name, overlap=True, every_n_train_steps=1, formats=())
        for kind in (ExportCallback, transformers.ExportCallback)
    ]
    lit, plain = Plain(), Regressor()
    trainer(callbacks[0], max_epochs=1).fit(lit, loader(), loader())
    arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, save_strategy="no")
    fitted = Trainer(plain, arguments, None, ROWS, callbacks=callbacks[1:])
    fitted.train()

    for callback, model in zip(callbacks, (lit, plain), strict=True):
        assert all(succeeded(job) for job in callback.jobs)
        torch.testing.assert_close(callback.jobs[-1].state_dict(), dict(model.state_dict()))
    assert fitted.optimizer.optimizer._optimizer_step_pre_hooks
