"""A toy task for the examples, and the check that each of them ends with.

The examples need a server: run `offramp serve` in another terminal first.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnxruntime
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from offramp import Job

POINTS = torch.randn(128, 8, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] * POINTS[:, 1] > 0).long()
Batch = tuple[torch.Tensor, ...]


def loader() -> DataLoader[Batch]:
    return DataLoader(TensorDataset(POINTS, LABELS), batch_size=16)


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer, rank: int, ranks: int) -> None:
    model.train()
    for x, y in loader():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rank::ranks]), y[rank::ranks])
        loss.backward()
        optimizer.step()


@torch.no_grad()
def validate(model: nn.Module) -> float:
    loss = nn.functional.cross_entropy(model.eval()(POINTS), LABELS)
    return loss.item()


def compare(job: Job, inputs: Mapping[str, torch.Tensor], expected: torch.Tensor) -> None:
    """Run the job's ONNX file, and fail unless it answers as the trained model did."""
    session = onnxruntime.InferenceSession(job.read("model.onnx"))
    actual = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0]
    torch.testing.assert_close(torch.from_numpy(actual), expected.detach(), atol=1e-4, rtol=1e-4)
    status = job.status()
    assert status.proof == "trainer"
    print(f"The export of step {status.step} matches the trained model. {status.name}")
