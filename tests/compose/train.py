"""`python train.py FOLDER`: trains on two ranks, exports, and saves what the model then says."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from offramp import Exporter


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x):
        # Once in each job's process, to leave the test time to kill the worker.
        if "RESTED" not in os.environ:
            os.environ["RESTED"] = "1"
            time.sleep(10)
        return self.layers(x)


def train(rank, folder):
    os.environ["RESTED"] = "1"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(20):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
    with Exporter(run="two-ranks") as exporter:
        exporter.submit(model, (x,), step=20, dynamic_axes="batch")
    if rank == 0:
        torch.save((x[:5], model.module(x[:5]).detach()), folder / "expected.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(Path(sys.argv[1]),), nprocs=2)
