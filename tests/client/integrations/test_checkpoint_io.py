"""Which of Lightning's checkpoints stay on the server."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from offramp import UsageError
from offramp.lightning import CheckpointIO
from tests.client.integrations.lit import Lit, loader, trainer
from tests.support import eventually

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.filterwarnings("ignore")]

SCORES = (5, 1, 4, 2, 3)


def fit(io, folder, **options):
    saver = ModelCheckpoint(folder, "{epoch}", **{"monitor": "loss/val", **options})
    trainer(saver, max_epochs=len(SCORES), plugins=[io]).fit(Lit(SCORES), loader(), loader())
    return saver


def stored(client, io):
    client.latest(io.run, wait=200)
    return [status.name for status in client.statuses(io.run)]


@pytest.mark.parametrize(
    ("mode", "remote_every", "best"), [("min", 1, (1, 3)), ("max", 100, (0, 2))]
)
def test_the_best_saves_and_the_newest_stay(client, run_name, tmp_path, mode, remote_every, best):
    ranking = {"monitor": "loss/val", "mode": mode}
    io = CheckpointIO(run=run_name, keep_best=2, keep_local=1, remote_every=remote_every, **ranking)
    saver = fit(io, tmp_path, save_top_k=3, save_last=True, **ranking)

    expected = [*(f"epoch={epoch}.ckpt" for epoch in best), "last.ckpt"]
    eventually(lambda: stored(client, io) == expected)
    elsewhere = CheckpointIO(run=run_name, spool_dir=tmp_path / "another-node")
    assert elsewhere.load_checkpoint(saver.best_model_path)["epoch"] == best[0]
    assert elsewhere.load_checkpoint(elsewhere.latest())["epoch"] == 4


def test_a_misspelled_monitor_costs_one_warning_and_no_save(client, run_name, tmp_path, caplog):
    io = CheckpointIO(run=run_name, keep_best=1, monitor="val_loss")
    fit(io, tmp_path, save_top_k=-1)
    assert len(stored(client, io)) == len(SCORES)
    assert sum("no scores for 'val_loss'" in message for message in caplog.messages) == 1


def test_the_mode_is_the_callbacks_and_one_that_contradicts_it_is_refused(
    client, run_name, tmp_path
):
    options = {"run": run_name, "keep_best": 1, "monitor": "loss/val"}
    fit(CheckpointIO(**options), tmp_path / "by default", mode="max")
    assert client.best(f"{run_name}.checkpoints", wait=60).status().metrics["loss/val"] == 5
    with pytest.raises(UsageError, match="has mode='max'"):
        fit(CheckpointIO(**options, mode="min"), tmp_path, mode="max")
    with pytest.raises(UsageError, match="need `monitor`"):
        CheckpointIO(run=run_name, keep_best=1)
