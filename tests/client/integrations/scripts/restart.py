"""Rank 1 dies before it submits step 0. After torchrun's restart, both ranks submit that step."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from offramp import Exporter

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
agent = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
rank = int(os.environ["RANK"])
# Only gloo's own keys are kept apart. Offramp's must be too, though the store is the same.
dist.init_process_group(
    "gloo", store=dist.PrefixStore(str(attempt), agent), rank=rank, world_size=2
)
dist.distributed_c10d._get_default_store = lambda: agent

model = torch.nn.Module()
local = torch.full((2,), float(attempt))
model.weight = torch.nn.Parameter(
    DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])
)
if attempt > 0 or rank == 0:
    with Exporter(run="restart") as exporter:
        exporter.submit(model, step=0, formats=())
dist.barrier()
os._exit(int(attempt == 0))
