"""`annotated.py FOLDER`: exports a model whose annotations only a type checker can resolve."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import onnxruntime
import torch
from torch import nn

import offramp

if TYPE_CHECKING:
    from jaxtyping import Float


@dataclass
class Settings:
    gain: Float = 2.0


class Result(NamedTuple):
    scores: Float[torch.Tensor]


def scaled(x: Float, settings: Settings) -> Float:
    return x * settings.gain


class Net(nn.Module):
    layer: Float

    def __init__(self):
        super().__init__()
        self.layer, self.settings = nn.Linear(4, 2), Settings()

    def forward(self, x: Float, labels: Float | None = None) -> Result:
        rows = [scaled(x[:, index], self.settings) for index in range(4)]
        return Result(self.layer(torch.stack(rows, 1)))


folder, model = Path(sys.argv[1]), Net().eval()
with offramp.Exporter(run="annotated", keep_local=1, spool_dir=folder / "spool") as exporter:
    with exporter.watch(model):
        model(torch.randn(3, 4))
    exporter.submit(model, local_only=True)
spooled = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
assert any(b"gain" in data for data in spooled)

status = offramp.export(model, torch.randn(3, 4), folder=folder / "out", dynamic_axes="batch")
x = torch.randn(7, 4)
(scores,) = onnxruntime.InferenceSession(folder / "out/model.onnx").run(None, {"x": x.numpy()})
torch.testing.assert_close(torch.tensor(scores), model(x).scores)
print(status.proof)
