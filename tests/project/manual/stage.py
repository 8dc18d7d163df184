"""The names that the reference's snippets take for granted. Each function sets one page's stage."""

import base64
import itertools
import json
from datetime import UTC, datetime
from pathlib import Path

import torch
from lab.models import unet
from safetensors.torch import save_file
from torch import nn

import offramp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.encoder = nn.Embedding(99, 8), nn.Linear(8, 8)

    def encode(self, tokens):
        return self.encoder(self.table(tokens))

    def forward(self, tokens):
        return {"last_hidden_state": self.encode(tokens)}

    def get_image_features(self, pictures):
        return self.encoder(pictures)

    get_text_features = encode


def common(page):
    tokens, batch = torch.randint(99, (2, 5)), torch.randn(4, 8)
    exporter = offramp.Exporter(run=page)
    found = {name: getattr(offramp, name) for name in offramp.__all__}
    return (
        found | locals() | {"offramp": offramp, "torch": torch, "model": unet(), "example": batch}
    )


def _with_a_run():
    """`unet-42`, whose events end after those that it has."""
    with offramp.Exporter(run="unet-42", monitor="val_loss", keep_last=3) as exporter:
        options = {"metrics": {"val_loss": 1}, "formats": ["onnx"]}
        job = exporter.submit(unet(), torch.ones(1, 8), **options)
    job.wait()
    job.set_alias("production")

    class Client(offramp.Client):
        def events(self, run):
            return itertools.islice(super().events(run, after="oldest"), 4)

    return {"Client": Client, "client": Client()}


def command_line(names):
    return _with_a_run()


results = command_line


def conversion(names):
    names["exporter"].watch(model := Net().eval())
    model(names["tokens"])
    return {"model": model}


def events(names):
    import standardwebhooks

    secret, body, now = base64.b64encode(bytes(32)).decode(), json.dumps({}), datetime.now(UTC)
    headers = {"webhook-id": "1", "webhook-timestamp": str(int(now.timestamp()))}
    headers["webhook-signature"] = standardwebhooks.Webhook(secret).sign("1", now, body)
    return locals() | _with_a_run() | {"serve": print}


def frameworks(names):
    from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: F401
    from transformers import TrainingArguments

    from tests.client.integrations.lit import Lit, loader
    from tests.client.integrations.test_transformers import ROWS, Regressor

    options = {"eval_strategy": "epoch", "num_train_epochs": 1, "report_to": [], "use_cpu": True}
    arguments, model = TrainingArguments("out", **options), Regressor()
    example = {"x": ROWS[0]["x"][None]}
    given = {"module": Lit(), "batches": loader(), "rows": ROWS, "consolidated": model.state_dict()}
    return locals() | given | _with_a_run() | {"step": 1}


def generation(names):
    from tests.export.generate.models import tiny
    from tests.export.test_graphless import tokenizer_of_bytes

    model, tokenizer = tiny("Llama", num_hidden_layers=1), tokenizer_of_bytes()
    model.save_pretrained("my-finetune")
    return locals()


def parts(names):
    def validate(clip):
        clip.eval().get_image_features(names["batch"])
        clip.get_text_features(names["tokens"])

    return {"clip": Net(), "validate": validate, "pictures": names["batch"], "latents": None}


def _bert():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))


def push(names):
    _bert().save_pretrained("bert-finetuned")
    torch.save({"state_dict": unet().state_dict()}, "epoch=9.ckpt")
    save_file({"input": names["batch"]}, "batch.safetensors")
    return {}


def python_api(names):
    from tests.export.test_graphless import tokenizer_of_bytes

    model, tokenizer, bert = names["model"].eval(), tokenizer_of_bytes(), _bert()
    names["exporter"].watch(model)
    model(names["batch"])
    Path("cards").mkdir()
    for file in ("labels.txt", "cards/card.md"):
        Path(file).write_text("cat")
    return locals() | {
        "optimizer": torch.optim.SGD(model.parameters()),
        "weights": model.state_dict(),
    }
