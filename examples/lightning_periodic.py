"""A save every 5 steps and every 10 minutes, with no validation at all.

python examples/lightning_periodic.py
"""

from __future__ import annotations

from datetime import timedelta

import lightning
from common import POINTS, compare, loader
from lightning_best import Classifier

from offramp import Client
from offramp.lightning import ExportCallback

if __name__ == "__main__":
    export = ExportCallback(
        run="lightning-periodic",
        every_n_train_steps=5,
        train_time_interval=timedelta(minutes=10),
    )
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp_spawn", max_steps=10, callbacks=[export]
    )
    trainer.fit(model, loader())
    compare(Client().latest("lightning-periodic", wait=300), {"x": POINTS}, model(POINTS))
