"""Two ranks submit models that nobody watches, and then show that they are still in step."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from offramp import Exporter

X, QUICK = torch.ones(2, 4), {"formats": ["torchscript"]}
COLLECTIVES = {
    "plain": lambda y: None,
    "gathers": lambda y: dist.all_gather([y.clone(), y.clone()], y),
    "waits": lambda y: dist.barrier(),
    "makes a group": lambda y: dist.new_group([0, 1]),
}


class Net(nn.Module):
    def __init__(self, collective):
        super().__init__()
        self.body, self.collective = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), collective

    def forward(self, x):
        y = self.body(x)
        if dist.is_initialized():
            self.collective(y)
        return y


dist.init_process_group("gloo")
with Exporter(run=sys.argv[1]) as exporter:
    for name, collective in COLLECTIVES.items():
        model = DistributedDataParallel(Net(collective))
        if dist.get_rank() == 0:
            exporter.submit(model, X, name=name, **QUICK)

    model = fully_shard(Net(COLLECTIVES["plain"]))
    exporter.submit(model, X, step=1, name="sharded", **QUICK)
    with exporter.watch(model), torch.no_grad():
        model.eval()(X)
    model.reshard()
    exporter.submit(model, X, step=2, name="sharded and watched", **QUICK)
    model.train()(torch.randn(2, 4)).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    exporter.submit(model, X, step=3, name="sharded, a step later", **QUICK)

total = torch.ones(1)
dist.all_reduce(total)
assert total == 2
dist.destroy_process_group()
