"""FSDPStrategy on two ranks. Rank 1 logs the opposite of rank 0's loss, and its clock races."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

from offramp.integrations import driver
from offramp.lightning import ExportCallback
from tests.client.integrations.lit import Lit, loader, trainer


class OnCpu(FSDPStrategy):
    """Lightning's own passes a device index, which a CPU does not have."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


class Saving(Lit):
    def on_train_end(self):
        state = self.trainer.strategy.model.state_dict()
        if self.global_rank == 0:
            own = {key.removeprefix("net."): value for key, value in state.items()}
            torch.save(own, Path(sys.argv[1], "trained.pt"))


model = Saving()
driver.time = SimpleNamespace(monotonic=lambda: model.global_step * 1000**model.global_rank)
improved = ExportCallback(
    run="fsdp1-improved", monitor="loss/val", only_improved=True, submodule="net", formats=["onnx"]
)
timed = ExportCallback(run="fsdp1-timed", train_time_interval=2.5, formats=())
fitted = trainer(improved, timed, strategy=OnCpu(), devices=2, max_epochs=4)
fitted.fit(model, loader(), loader())
