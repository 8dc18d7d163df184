"""`train.py RUN KIND`: exports a watched model, and leaves another of its answers in RUN.json."""

import importlib.metadata
import json
import platform
import sys
from pathlib import Path

import torch
from torch import nn

import offramp


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 8), nn.LayerNorm(8)
        self.attend = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, input_ids):
        x = self.norm(self.embed(input_ids))
        return (self.attend(x, x, x, need_weights=False)[0],)


def gemma():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.GemmaModel(transformers.GemmaConfig(vocab_size=50, **sizes, **heads))


run, kind = sys.argv[1:]
torch.manual_seed(0)
model, other = {"net": Net, "gemma": gemma}[kind]().eval(), torch.randint(50, (3, 9))
with offramp.Exporter(run=run, require_proof=True) as exporter, torch.no_grad():
    with exporter.watch(model):
        model(input_ids=torch.randint(50, (2, 5)))
    job = exporter.submit(model, step=1)
    expected = model(input_ids=other)[0]
status = job.wait(240)
if not status.error:
    assert offramp.restore(run).state_dict.keys() == model.state_dict().keys()
versions = {name: importlib.metadata.version(name) for name in ("torch", "grpcio", "protobuf")}
print("Python", platform.python_version(), versions)
Path(f"{run}.json").write_text(json.dumps([job.id, other.tolist(), expected.tolist()]))
