"""Fine-tunes a T5 that is held as `self.model` under FSDP, and gets it back whole.

python examples/lightning_fsdp_t5.py
"""

from __future__ import annotations

import lightning
import torch
from common import compare
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset
from transformers import T5Config, T5ForConditionalGeneration

from offramp import Client
from offramp.lightning import ExportCallback

TOKENS = torch.randint(1, 64, (16, 6), generator=torch.Generator().manual_seed(0))


class Translator(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        # Small and random, to run anywhere. `from_pretrained("google-t5/t5-small")` works alike.
        config = T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
        config.decoder_start_token_id = 0
        self.model = T5ForConditionalGeneration(config)

    def configure_model(self) -> None:
        for block in (*self.model.encoder.block, *self.model.decoder.block):
            fully_shard(block, mesh=self.device_mesh["data_parallel"])  # type: ignore[index]
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])  # type: ignore[index]

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(input_ids=batch[0], labels=batch[0].flip(1)).loss
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    export = ExportCallback(run="t5-fsdp", formats=("onnx",))
    module = Translator()
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, callbacks=[export]
    )
    batches = DataLoader(TensorDataset(TOKENS), batch_size=4)
    trainer.fit(module, batches, batches)

    inputs = {"input_ids": TOKENS[:5], "decoder_input_ids": TOKENS[5:10, :4]}
    with torch.no_grad():
        expected = module.model.eval()(**inputs).logits  # Sharded, so every rank takes part.
    if trainer.is_global_zero:
        job = Client().latest("t5-fsdp", wait=300)
        weights = job.state_dict()
        assert weights["lm_head.weight"] is weights["shared.weight"]
        compare(job, inputs, expected)
