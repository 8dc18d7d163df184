"""TorchScript and ONNX whenever `loss/val` improves, from two devices.

python examples/lightning_best.py
"""

from __future__ import annotations

import lightning
import torch
from common import POINTS, Batch, compare, loader, network
from torch import nn

from offramp import Client
from offramp.lightning import ExportCallback


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = network()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.network(x)
        return logits

    def training_step(self, batch: Batch) -> torch.Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: Batch) -> None:
        logits = self(batch[0])
        self.log("loss/val", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("acc/val", (logits.argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    export = ExportCallback(
        run="lightning-best",
        monitor="loss/val",
        only_improved=True,
        name="epoch={epoch}-loss={loss/val:.3f}-acc={acc/val:.2f}",
        formats=("onnx", "torchscript"),
    )
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, callbacks=[export]
    )
    trainer.fit(model, loader(), loader())
    if trainer.is_global_zero:
        compare(Client().best("lightning-best", wait=300), {"x": POINTS}, model(POINTS))
