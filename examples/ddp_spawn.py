"""Trains with `mp.spawn` and DDP, and reads the model in the parent after the ranks have exited.

python examples/ddp_spawn.py
"""

from __future__ import annotations

import tempfile

import torch
import torch.distributed as dist
from common import POINTS, compare, network, train_epoch, validate
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

from offramp import Client, Exporter

RANKS = 2


def train(rank: int, rendezvous: str, exporter: Exporter, answers: torch.Tensor) -> None:
    dist.init_process_group("gloo", f"file://{rendezvous}/store", rank=rank, world_size=RANKS)
    model = DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    exporter.watch(model)
    for epoch in range(3):
        train_epoch(model, optimizer, rank, RANKS)
        exporter.submit(model, step=epoch, metrics={"loss": validate(model)})  # On every rank.
    answers[rank] = model.module(POINTS).detach()
    dist.destroy_process_group()  # Nobody calls exporter.close(), and nothing is lost.


if __name__ == "__main__":
    answers = torch.zeros(RANKS, len(POINTS), 2).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        spawn(train, (folder, Exporter(run="ddp-spawn"), answers), RANKS)

    job = Client().latest("ddp-spawn", wait=300)
    model = network()
    model.load_state_dict(job.state_dict())
    torch.testing.assert_close(model(POINTS), answers[0])
    compare(job, {"input": POINTS}, answers[0])
