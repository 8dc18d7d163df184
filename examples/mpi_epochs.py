"""A save after every epoch under MPI. One rank sends, with no guard and no barrier.

mpiexec -n 2 python examples/mpi_epochs.py
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from common import POINTS, compare, network, train_epoch, validate
from torch.nn.parallel import DistributedDataParallel

from offramp import Client, Exporter

rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
ranks = int(os.environ.get("PMI_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
os.environ.setdefault("MASTER_PORT", "29500")
dist.init_process_group("gloo", rank=rank, world_size=ranks)

model = DistributedDataParallel(network())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
with Exporter(run="mpi") as exporter:
    exporter.watch(model)
    for epoch in range(3):
        train_epoch(model, optimizer, rank, ranks)
        exporter.submit(model, step=epoch, metrics={"loss": validate(model)})

dist.destroy_process_group()

if rank == 0:  # Only the check is guarded, to print it once.
    compare(Client().latest("mpi", wait=300), {"input": POINTS}, model.module(POINTS))
