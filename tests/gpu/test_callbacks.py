"""Lightning and Transformers' Trainer on a GPU."""

import copy

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import offramp.lightning
import offramp.transformers
from offramp import JobState
from tests.gpu import training
from tests.gpu.training import DEVICE, assert_right, bert, llama, new_run, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.spread, pytest.mark.timeout(900)]


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 1)
        )

    def forward(self, x):
        return self.body(x) + torch.ones(1, device=self.device, dtype=self.dtype)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).abs().mean()

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def assert_all_succeed(jobs):
    assert jobs
    for status in (job.wait(600) for job in jobs):
        assert status.state is JobState.SUCCEEDED, status.error


@pytest.mark.parametrize(
    ("precision", "strategy"),
    [
        ("16-mixed", "auto"),
        ("bf16-true", "auto"),
        pytest.param("bf16-mixed", "fsdp", marks=pytest.mark.cuda),
    ],
)
def test_lightning(precision, strategy):
    """In float16 it also averages the weights, and overlaps."""
    is_rich, x, task = precision == "16-mixed", torch.randn(100, 32), Task()
    data = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, pin_memory=True)
    export = offramp.lightning.ExportCallback(run=new_run(), monitor="error", overlap=is_rich)
    averaging = [lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)] * is_rich
    lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        strategy=strategy,
        precision=precision,
        max_epochs=3,
        callbacks=[export, *averaging],
        logger=False,
        enable_checkpointing=False,
    ).fit(task, data, data)
    assert_all_succeed(export.jobs)
    last, plain = export.jobs[-1], Task()
    plain.load_state_dict(last.state_dict() if strategy == "fsdp" else task.state_dict())
    assert_right(last, plain, {"x": x[:3]})


def fit(model, label, callback, **arguments):
    texts = torch.randint(3, 500, (20, 12))
    data = [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": label(ids)}
        for ids in texts
    ]
    arguments |= {"eval_strategy": "epoch", "save_strategy": "no", "use_cpu": DEVICE == "cpu"}
    export = offramp.transformers.ExportCallback(run=new_run(), monitor="eval_loss", **callback)
    transformers.Trainer(
        model,
        transformers.TrainingArguments("out", num_train_epochs=2, report_to=[], **arguments),
        train_dataset=data,
        eval_dataset=data,
        callbacks=[export],
    ).train()
    assert_all_succeed(export.jobs)
    return export.jobs[-1]


def test_the_trainer_in_float16_with_overlap():
    plain = copy.deepcopy(model := bert())
    job = fit(model, lambda ids: int(ids[0] % 2), {"overlap": True}, fp16=DEVICE == "cuda")
    plain.load_state_dict(model.state_dict())
    assert_right(job, plain.to(DEVICE), tokens(3))


def test_the_trainer_gives_a_folder_that_generates():
    options = {"bf16": True, "gradient_checkpointing": True}
    job = fit(llama(torch.bfloat16), lambda ids: ids, {"formats": ["onnx-generate"]}, **options)
    assert job.status().proof == "trainer"


@pytest.mark.cuda
def test_the_trainer_under_fsdp():
    training.join_a_group_of_one()
    plain = copy.deepcopy(model := llama())
    job = fit(model, lambda ids: ids, {}, bf16=True, fsdp="full_shard auto_wrap")
    plain.load_state_dict(job.state_dict())
    assert_right(job, plain.to(DEVICE), tokens(3))


@pytest.mark.cuda
def test_a_tied_language_model_of_over_2_gb_is_stored_once():
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 16}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(tie_word_embeddings=True, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    job = fit(model, lambda ids: ids, {"formats": ["onnx", "onnx-generate"]}, bf16=True)
    stored = sum(each.size for each in set(job.status().artifacts.values()))
    assert stored < 1.05 * sum(each.nbytes for each in model.parameters())
