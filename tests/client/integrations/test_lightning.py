import logging
import sys

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from offramp import ExportFailed, JobState, OfframpError
from offramp.lightning import CheckpointIO, ExportCallback
from tests.client.integrations.launch import SCRIPTS, run, torchrun
from tests.client.integrations.lit import Lit, Steps, loader, trainer

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]


def exported(client, name):
    """Step and monitored value of each job."""
    return [(status.step, status.metrics.get("loss/val")) for status in client.statuses(name)]


def test_training_is_the_same_with_and_without_export(client, run_name):
    plain, watched = Lit(), Lit()
    torch.manual_seed(1)
    trainer(max_epochs=3).fit(plain, loader(), loader())
    torch.manual_seed(1)
    callback = ExportCallback(run=run_name, formats=["onnx"])
    trainer(callback, max_epochs=3).fit(watched, loader(), loader())
    assert watched.losses == plain.losses
    statuses = [job.wait(200) for job in callback.jobs]
    assert [(s.state, s.graph_reused) for s in statuses] == [
        (JobState.SUCCEEDED, reused) for reused in (False, True, True)
    ]


def test_the_best_score_survives_a_resume_and_only_fitting_counts(client, run_name, tmp_path):
    def fit(epochs, ckpt_path=None):
        callback = ExportCallback(run=run_name, monitor="loss/val", only_improved=True, formats=())
        saver = ModelCheckpoint(tmp_path, save_last=True)
        fitted = trainer(callback, saver, max_epochs=epochs)
        fitted.fit(Lit(), loader(), loader(), ckpt_path=ckpt_path)
        fitted.validate(Lit([-1] * 9), loader(), verbose=False)

    fit(2)
    fit(5, tmp_path / "last.ckpt")
    assert exported(client, run_name) == [(4, 3), (8, 2), (16, 1)]


def test_a_periodic_save_does_not_inherit_an_earlier_validations_score(client, run_name):
    options = {"monitor": "loss/val", "every_n_train_steps": 3, "every_n_epochs": 2}
    callback, model = ExportCallback(run=run_name, formats=(), submodule="net", **options), Lit()
    trainer(callback, max_epochs=4, accumulate_grad_batches=2).fit(model, loader(), loader())
    assert exported(client, run_name) == [(3, None), (4, 2), (6, None), (8, 1)]
    for job in callback.jobs:
        step = job.wait(100).step
        assert torch.equal(job.state_dict()["0.weight"], model.weights[step])


@pytest.mark.parametrize("validation", [None, loader()], ids=["alone", "beside validation"])
def test_a_training_metric_is_monitored_at_the_end_of_its_own_epoch(client, run_name, validation):
    model = Lit()
    callback = ExportCallback(run=run_name, monitor="loss/train", formats=())
    trainer(callback, max_epochs=2).fit(model, loader(), validation)
    means = [sum(model.losses[:4]) / 4, sum(model.losses[4:]) / 4]
    assert [s.metrics["loss/train"] for s in client.statuses(run_name)] == pytest.approx(means)


def test_pytorch_lightning_works_too(client, run_name):
    class Old(Steps, pytorch_lightning.LightningModule):
        pass

    callback = ExportCallback(run=run_name, formats=["onnx"], name="{epoch:02d}-{loss/val}")
    plugins = [CheckpointIO(run=run_name)]
    fitted = trainer(callback, package=pytorch_lightning, max_epochs=1, plugins=plugins)
    fitted.fit(Old(), loader(), loader())
    assert client.latest(run_name, wait=200).status().name == "00-3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"submodule": "model"}, "the modules in Lit are net, mean"),
        ({"example_inputs": (1, 2)}, "do not fit Lit.forward"),
        ({"dynamic_axes": {"image": {0: "batch"}}}, "inputs of Lit.forward are x"),
        ({"name": "{loss:.2q}"}, "malformed"),
        ({"every_n_step": 3}, "no option 'every_n_step'"),
        ({"train_time_interval": "5m"}, "timedelta"),
        ({"example_inputs": torch.ones(2, 5), "check": True}, "shapes"),
    ],
)
def test_a_mistake_in_the_set_up_shows_before_the_first_step(run_name, options, message):
    model = Lit()
    with pytest.raises(OfframpError, match=message):
        trainer(ExportCallback(run=run_name, **options)).fit(model, loader(), loader())
    assert model.losses == []


def test_later_trouble_stops_training_only_on_request(client, run_name, caplog):
    class Unsendable(Lit):
        def on_train_start(self):
            self.register_buffer("late", torch.ones(1, dtype=torch.complex128))

    model = Unsendable()
    callback = ExportCallback(run=run_name, monitor="val_los")
    trainer(callback, max_epochs=2).fit(model, loader(), loader())
    assert len(model.losses) == 8
    ours = [record for record in caplog.records if record.name == "offramp"]
    assert [record.levelno for record in ours] == [logging.WARNING, logging.ERROR, logging.ERROR]
    assert "loss/val" in ours[0].getMessage()

    callback = ExportCallback(run=run_name, example_inputs=torch.ones(2, 5), raise_on_error=True)
    with pytest.raises(ExportFailed):
        trainer(callback, max_epochs=1).fit(Lit(), loader(), loader())


def test_sharded_ranks_whose_metrics_and_clocks_differ_do_not_hang(server, client, tmp_path):
    run([*torchrun(2), SCRIPTS / "lightning_ranks.py", tmp_path], server, tmp_path)
    assert exported(client, "fsdp1-improved") == [(2, 3), (4, 2), (8, 1)]
    expected = torch.load(tmp_path / "trained.pt")
    torch.testing.assert_close(client.best("fsdp1-improved", wait=200).state_dict(), expected)
    client.latest("fsdp1-timed", wait=200)
    timed = [(status.step, status.state) for status in client.statuses("fsdp1-timed")]
    assert timed == [(step, JobState.SUCCEEDED) for step in (3, 6)]


def test_killed_training_resumes_to_identical_losses(server, client, run_name, tmp_path):
    from tests.client.integrations.scripts.lightning_resume import fit

    whole = fit(f"{run_name}-whole", tmp_path / "whole")
    command = [sys.executable, SCRIPTS / "lightning_resume.py", run_name, tmp_path / "killed"]
    run(command, server, tmp_path, succeeds=False)

    # Epochs 0 to 3 were saved, and of those 0 and 2 went to the server.
    elsewhere = CheckpointIO(run=run_name, spool_dir=tmp_path / "another-node")
    client.latest(elsewhere.run, wait=100)
    assert elsewhere.load_checkpoint(elsewhere.latest())["epoch"] == 2
    assert fit(run_name, tmp_path / "killed") == whole[16:]
    client.latest(elsewhere.run, wait=100)
    assert elsewhere.load_checkpoint("last.ckpt")["epoch"] == 5
    assert CheckpointIO(run=f"{run_name}-new").latest() is None


def test_a_checkpoint_from_before_the_plugin_still_loads(run_name, tmp_path):
    torch.save({"epoch": 1}, tmp_path / "old.ckpt")
    assert CheckpointIO(run=run_name).load_checkpoint(tmp_path / "old.ckpt") == {"epoch": 1}


def test_the_direction_is_the_checkpoint_callbacks(client, run_name, tmp_path):
    export = ExportCallback(run=run_name, monitor="loss/val", keep_best=1, formats=())
    saving = ModelCheckpoint(tmp_path, monitor="loss/val", mode="max")
    trainer(export, saving, max_epochs=4).fit(Lit(), loader(), loader())
    assert client.best(run_name, wait=60).status().metrics["loss/val"] == 5
    assert "not clear whether" in client.best(run_name).status().warnings[0]  # It is a loss.
