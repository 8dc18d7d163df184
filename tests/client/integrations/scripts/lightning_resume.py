"""Trains with Offramp's CheckpointIO. As a script, it is killed in the middle of epoch 4."""

import os
import signal
import sys

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from offramp.lightning import CheckpointIO
from tests.client.integrations.lit import Lit, loader, trainer


class Resumable(Lit):
    def __init__(self, fatal_step, activation):
        super().__init__()
        self.save_hyperparameters()

    def on_train_batch_start(self, *_):
        torch.manual_seed(self.global_step)  # Lightning's checkpoints have no random state.
        if self.global_step == self.hparams.fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(run, folder, fatal_step=None):
    model, plugin = Resumable(fatal_step, torch.nn.ReLU), CheckpointIO(run=run, remote_every=2)
    fitted = trainer(ModelCheckpoint(folder, save_last=True), plugins=[plugin], max_epochs=6)
    fitted.fit(model, loader(), ckpt_path="last")
    return model.losses


if __name__ == "__main__":
    fit(sys.argv[1], sys.argv[2], fatal_step=18)
