"""On four ranks: trains a model in each layout, submits it, and saves what the export should be."""

import copy
import gc
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import profile

from offramp import CaptureError, Exporter
from tests.client.memory import buffer_bytes


class Net(nn.Module):
    """Its sizes divide unevenly, and one is smaller than the count of ranks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.block = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
        self.gate = nn.Linear(6, 1)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("shift", torch.full((11,), float(dist.get_rank() + 1)))

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        return self.head(hidden * self.gate(hidden)) + self.shift


def fsdp2(model, mesh=None, **options):
    fully_shard(model.block, mesh=mesh or LINE, **options)
    return fully_shard(model, mesh=mesh or LINE, **options)


def tensor_parallel(model):
    parallelize_module(model.block, GRID["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def fsdp1(model, **options):
    options |= {"device_id": torch.device("cpu")}
    model.block = FSDP(checkpoint_wrapper(model.block), **options)
    return FSDP(model, **options)


LAYOUTS = {
    "fsdp2": fsdp2,
    "fsdp2-bf16": lambda m: fsdp2(m, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
    "hybrid": lambda m: fsdp2(m, GRID),
    "tensor-parallel": tensor_parallel,
    "fsdp2-over-tp": lambda m: fsdp2(tensor_parallel(m), GRID["outer"]),
    "fsdp1": fsdp1,
    "fsdp1-orig-params": lambda m: fsdp1(m, use_orig_params=True),
    "fsdp1-hybrid": lambda m: fsdp1(
        m, device_mesh=GRID, sharding_strategy=ShardingStrategy.HYBRID_SHARD
    ),
}


def collectives_in(action):
    with profile() as recorded:
        result = action()
    return result, [e.name for e in recorded.events() if e.name.startswith(("c10d", "gloo"))]


def main(prefix, out):
    rank, tokens, facts = dist.get_rank(), torch.arange(10).view(2, 5), {}
    _, facts["barrier"] = collectives_in(dist.barrier)
    with Exporter(run=prefix) as exporter:
        for step, (name, shard) in enumerate(LAYOUTS.items()):
            torch.manual_seed(step)
            model = shard(Net())
            # Ranks that share a tensor-parallel layer must have the same loss.
            (model(tokens).float() - (rank + 1)).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.05, foreach=False).step()
            with torch.no_grad():
                model.eval()(tokens)
                _, unwatched = collectives_in(lambda: model(tokens))  # noqa: B023
                with exporter.watch(model):  # The call leaves gathered copies in the root.
                    _, watched = collectives_in(lambda: model(tokens))  # noqa: B023
            assert sorted(watched) == sorted(unwatched)

            options = {"formats": ["onnx"], "step": step, "name": name, "metrics": {"rank": rank}}
            job, calls = collectives_in(lambda: exporter.submit(model, tokens, **options))  # noqa: B023
            inner = getattr(model, "module", model)  # As a LightningModule would pass itself.
            parts = [
                exporter.submit(part, step=step, formats=()).id for part in (inner, inner.gate)
            ]
            facts[name] = {"job": job.id, "parts": parts, "collectives": calls}

            whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            if rank == 0:
                torch.save(copy.deepcopy(whole), out / f"{name}.pt")
        given = whole if rank == 0 else {}
        job = exporter.submit(model, tokens, state_dict=given, step=99, require_proof=False)
        facts["consolidated"] = job.id

    large = fully_shard(nn.Linear(2048, 2048), mesh=GRID)
    with Exporter(run=f"{prefix}-large") as exporter:
        exporter.submit(large, step=0, formats=())
        facts["buffer"] = buffer_bytes()

    model = fsdp2(Net())
    with Exporter(run=f"{prefix}-best", monitor="loss", only_improved=True) as exporter:
        exporter.best_score = 4  # As after a resume.
        for step, loss in enumerate([5, 2, 3, 1]):
            metrics = {"loss": loss if rank == 0 else -loss}
            exporter.submit(model, step=step, metrics=metrics, formats=()).wait(200)
    with Exporter(run=f"{prefix}-frozen") as exporter:
        exporter.submit(model.embed, step=0, formats=())
        gc.freeze()
        model(tokens)  # The root's modules now hold gathered copies, which look like any parameter.
        facts["known"] = exporter.submit(model.embed, step=1, formats=()).id
        try:
            exporter.submit(model.gate, step=2, formats=())
        except CaptureError as error:
            facts["frozen"] = str(error)
    if rank != 2:
        with Exporter(run=f"{prefix}-missing") as exporter:
            exporter.submit(model, step=0, formats=())
    (out / f"{rank}.json").write_text(json.dumps(facts))
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    LINE = init_device_mesh("cpu", (4,))
    GRID = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    main(sys.argv[1], Path(sys.argv[2]))
    dist.destroy_process_group()
