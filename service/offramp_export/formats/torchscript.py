"""`model.pt`."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from offramp.snapshot.weights.collecting import is_dense
from offramp.snapshot.weights.topology import identity
from offramp_export.formats.base import Route
from offramp_export.formats.reusable import Reusable, Skeleton
from offramp_export.reference.artifact import Runner
from offramp_export.runtimes.pytorch import open_torchscript
from offramp_export.trace.caches import caches_used
from offramp_export.trace.scripted import around_trace, compiled


class TorchScript(Reusable):
    file = "model.pt"
    stage = "trace"
    _sources: dict[str, str]
    """By its name in the saved module, the name of each tensor that is the model's."""

    def conversions(self) -> Mapping[str, Route]:
        return {"trace": self._trace, "script": self._script}

    def _trace(self, path: Path) -> None:
        traced = self.conversion.trace()
        self._save(around_trace(traced, self.conversion.signature, guarded=True), path)

    def _script(self, path: Path) -> None:
        conversion = self.conversion
        paths = conversion.reference.output_paths
        # The compiler learns an attribute's type from its value, which an unused cache lacks.
        with caches_used(conversion.reference):
            module = compiled(conversion.flat, conversion.signature, paths, guarded=True)
            self._save(module, path)

    def _save(self, module: Any, path: Path) -> None:
        torch.jit.save(module, path)
        names = {identity(t): name for name, t in self.tensors.items() if is_dense(t)}
        slots = ((slot, tensor) for slot, tensor in _slots(module).items() if is_dense(tensor))
        self._sources = {slot: names[identity(t)] for slot, t in slots if identity(t) in names}

    def skeleton(self) -> Skeleton | None:
        if not all(map(is_dense, self.tensors.values())):
            return None
        module, file = torch.jit.load(self.path), io.BytesIO()
        slots = _slots(module)
        for slot in self._sources:
            slots[slot].data = slots[slot].new_empty(0)
        torch.jit.save(module, file)
        graph = msgspec.msgpack.encode((file.getvalue(), self._sources))
        return Skeleton(graph, self._sources.values())

    def bind(self, graph: bytes, path: Path) -> None:
        file, sources = msgspec.msgpack.decode(graph, type=tuple[bytes, dict[str, str]])
        module, tensors = torch.jit.load(io.BytesIO(file)), self.tensors
        slots = _slots(module)
        for slot, source in sources.items():
            slots[slot].data = tensors[source].detach()
        torch.jit.save(module, path)

    def load(self, path: Path) -> Runner:
        return open_torchscript(path)


def _slots(module: Any) -> dict[str, Tensor]:
    lists = module.named_parameters, module.named_buffers
    return {name: tensor for named in lists for name, tensor in named(remove_duplicate=False)}
