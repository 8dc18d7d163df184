"""Tunes LoRA adapters with the `Trainer` of Transformers, and exports them merged into the model.

torchrun --nproc-per-node 2 examples/trainer_lora.py
"""

from __future__ import annotations

import tempfile

import torch
from common import compare
from peft import LoraConfig, get_peft_model
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from offramp import Client
from offramp.transformers import ExportCallback

torch.manual_seed(0)
tokens = torch.randint(64, (32, 6))
rows = [{"input_ids": row, "labels": int(row[0] > 31)} for row in tokens]
config = BertConfig(
    vocab_size=64, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
)
model = get_peft_model(BertForSequenceClassification(config), LoraConfig(task_type="SEQ_CLS"))

export = ExportCallback(run="trainer-lora", monitor="eval_loss", merge_lora=True, formats=("onnx",))
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, num_train_epochs=2, eval_strategy="epoch", learning_rate=0.05, use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[export])
    trainer.train()

if trainer.is_world_process_zero():
    expected = model.eval()(input_ids=tokens).logits
    compare(Client().latest("trainer-lora", wait=300), {"input_ids": tokens}, expected)
