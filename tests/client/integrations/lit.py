"""A LightningModule whose validation losses are scripted, and a quiet trainer."""

import lightning
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def loader():
    return DataLoader(X, batch_size=4)


class Steps:
    def __init__(self, scores=(3, 2, 5, 1, 4, 0.5)):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2))
        self.mean = torchmetrics.MeanMetric()
        self.example_input_array = X[:2]
        self.scores, self.losses, self.weights = scores, [], {}

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = self(batch).square().mean()
        self.losses.append(loss.item())
        self.mean(loss)
        self.log("loss/train", self.mean, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def on_train_batch_end(self, *_):
        if self.trainer.world_size == 1:
            self.weights[self.global_step] = self.net[0].weight.detach().clone()

    def validation_step(self, batch):
        self(batch)
        score = 0 if self.trainer.sanity_checking else self.scores[self.current_epoch]
        self.log("loss/val", float(score) * (-1) ** self.global_rank, batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)]


class Lit(Steps, lightning.LightningModule):
    pass


def trainer(*callbacks, package=lightning, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet["enable_checkpointing"] = any("Checkpoint" in type(c).__name__ for c in callbacks)
    return package.Trainer(callbacks=list(callbacks), **{"accelerator": "cpu", **quiet, **options})
