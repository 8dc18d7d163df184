"""Finds the shards that this rank holds, without a collective.

FSDP and DeepSpeed offer no public way to do that, so their private attributes are read here.
"""

from __future__ import annotations

import gc
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from offramp.errors import CaptureError
from offramp.snapshot.format.description import Placement
from offramp.snapshot.memo import per_class

FLAT_PARAMETER = "_flat_param"
"""The attribute under which FSDP1 keeps a unit's parameters, joined."""


@dataclass(frozen=True, eq=False)
class Shard:
    """Stands for a tensor of which this rank sends `data`: some of it, or none."""

    data: torch.Tensor
    placement: Placement
    requires_grad: bool
    is_parameter: bool
    distributed: bool
    """Whether any other rank holds another part."""
    problem: str = ""
    """Why `data` is not there. It continues a sentence that begins with the tensor's key."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.placement.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.data.dtype


class Shards:
    """The sharded tensors of one model."""

    def __init__(self, model: nn.Module, modules: Iterable[nn.Module]) -> None:
        """`modules` are all those inside the model, wrappers included."""
        self._dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
        self._has_zero, self._has_float8 = "deepspeed" in sys.modules, "torchao" in sys.modules
        self._converted: dict[int, Shard] = {}
        self._held: dict[int, dict[str, Shard]] = {}
        self.compute_dtypes: set[torch.dtype | None] = set()
        """What FSDP's mixed precision converts parameters to for a forward pass."""
        if "torch.distributed.fsdp" in sys.modules:
            for module in dict.fromkeys((*modules, *_units_around(model))):
                for owner, name, shard in (*_fsdp1(module), *self._fsdp2(module)):
                    self._held.setdefault(id(owner), {})[name] = shard
                if is_unit(type(module)):
                    self.compute_dtypes.add(_compute_dtype(module))

    def __bool__(self) -> bool:
        return bool(self._held or self._converted)

    def parameters(self, module: nn.Module) -> dict[str, Any]:
        """The module's own parameters as they were before it was sharded."""
        own = {name: self.of(value) for name, value in module._parameters.items()}
        own.pop(FLAT_PARAMETER, None)
        return own | self._held.get(id(module), {})

    def of(self, value: Any) -> Any:
        """The shard of a DTensor or of a parameter of ZeRO-3, and any other value as it is."""
        if isinstance(value, self._dtensor):
            convert = _dtensor_shard
        elif self._has_zero and isinstance(value, nn.Parameter) and "ds_tensor" in vars(value):
            convert = _zero3_shard
        elif self._has_float8 and _inside_float8(value) is not value:
            convert = _whole_shard
        else:
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = convert(value)
        return self._converted[id(value)]

    def _fsdp2(self, module: nn.Module) -> Iterator[tuple[nn.Module, str, Shard]]:
        if not hasattr(type(module), "_get_fsdp_state"):
            return
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
            for parameter in group.fsdp_params:
                # After a forward pass the module itself may hold a gathered, lower-precision copy.
                shard, info = self.of(parameter.sharded_param), parameter._module_info
                yield info.module, info.param_name, shard
                for owner, name in zip(info.shared_modules, info.shared_param_names, strict=True):
                    yield owner, name, shard


_around: weakref.WeakKeyDictionary[nn.Module, list[weakref.ref[nn.Module]]]
_around = weakref.WeakKeyDictionary()


def _units_around(model: nn.Module) -> list[nn.Module]:
    """The FSDP units that hold a model which is a part of a larger one.

    Its parameters may belong to such a unit, and are then fragments, or missing, or stale copies.
    A module has no link to its parent, so the first call has to search the heap.
    """
    if not vars(model).get("_is_fsdp_managed_module") or is_unit(type(model)):
        return []
    if model not in _around:
        units = (found for found in gc.get_objects() if is_unit(type(found)))
        around = [unit for unit in units if any(inner is model for inner in unit.modules())]
        if not around and gc.get_freeze_count():
            raise CaptureError(
                f"This {type(model).__name__} is part of an FSDP model that gc.freeze() hides. "
                "Submit the sharded root, or submit this module once before gc.freeze()."
            )
        _around[model] = list(map(weakref.ref, around))
    return [unit for reference in _around[model] if (unit := reference()) is not None]


@per_class
def is_unit(cls: type) -> bool:
    names = {base.__name__ for base in cls.__mro__} if issubclass(cls, nn.Module) else set()
    return bool(names & {"FullyShardedDataParallel", "FSDPModule"})


def _compute_dtype(unit: Any) -> torch.dtype | None:
    is_fsdp2 = hasattr(type(unit), "_get_fsdp_state")
    policy = unit._get_fsdp_state()._mp_policy if is_fsdp2 else unit.mixed_precision
    return getattr(policy, "param_dtype", None)


@per_class
def original_class(cls: type[nn.Module]) -> type[nn.Module]:
    """The class that a module had before `fully_shard` or `replicate` swapped it."""
    while cls.__module__.startswith("torch.distributed.") and len(cls.__bases__) == 2:
        mixin, original = cls.__bases__
        if not cls.__name__.endswith(original.__name__) or issubclass(mixin, nn.Module):
            break
        cls = original
    return cls


def _dtensor_shard(tensor: Any) -> Shard:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, placements, shape = tensor.device_mesh, tensor.placements, tuple(tensor.shape)
    if any(placement.is_partial() for placement in placements):
        raise CaptureError(
            f"A tensor of shape {list(shape)} is a partial sum, which no rank can resolve alone. "
            "Redistribute it before submitting."
        )
    coordinate = mesh.get_coordinate()
    # Of each set of replicas, one sends. A mesh without rank 0 is itself a replica: the slice of a
    # larger mesh along which a tensor is not split.
    sends = (
        coordinate is not None
        and bool((mesh.mesh == 0).any())
        and not any(at and p.is_replicate() for at, p in zip(coordinate, placements, strict=True))
    )
    local = _inside_float8(tensor._local_tensor).detach()
    data, placement = local.new_empty(0), Placement(shape)
    if sends and local.numel():
        _check_contiguous(tensor)
        size, offset = compute_local_shape_and_global_offset(shape, mesh, placements)
        data = local[tuple(slice(length) for length in size)]
        placement = Placement(shape, tuple(offset))
    distributed = any(not p.is_replicate() and mesh.size(i) > 1 for i, p in enumerate(placements))
    return Shard(
        data, placement, tensor.requires_grad, isinstance(tensor, nn.Parameter), distributed
    )


def _check_contiguous(tensor: Any) -> None:
    """A strided shard is one box only if later mesh axes undo the stride, as in FSDP over TP."""
    for index, placement in enumerate(tensor.placements):
        later = math.prod(
            tensor.device_mesh.size(axis)
            for axis, other in enumerate(tensor.placements)
            if axis > index and getattr(other, "dim", None) == getattr(placement, "dim", -1)
        )
        if getattr(placement, "split_factor", later) != later:
            raise CaptureError(
                f"A tensor of shape {list(tensor.shape)} is sharded in stripes ({placement}). "
                "Consolidate the weights and pass them as `state_dict=`."
            )


def _inside_float8(tensor: Any) -> Any:
    """torchao wraps a weight so that FSDP gathers it in float8. The values stay as they are."""
    is_wrapped = type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor"
    return tensor._tensor if is_wrapped else tensor


def _whole_shard(tensor: Any) -> Shard:
    placement = Placement(tuple(tensor.shape), (0,) * tensor.dim())
    return Shard(_inside_float8(tensor).detach(), placement, tensor.requires_grad, True, False)


def _zero3_shard(tensor: Any) -> Shard:
    """Each rank holds an equal run of the flattened tensor, with padding after the last element."""
    partition, group = tensor.ds_tensor, tensor.ds_process_group or torch.distributed.group.WORLD
    ranks = torch.distributed.get_process_group_ranks(group)
    start = partition.ds_numel * ranks.index(torch.distributed.get_rank())
    count = max(0, min(partition.ds_numel, tensor.ds_numel - start)) if 0 in ranks else 0
    data, problem = partition.detach().flatten()[:count], ""
    if partition.status.name != "AVAILABLE" or partition.dtype == torch.int8:
        problem = (
            "is offloaded to NVMe or quantized by DeepSpeed. Consolidate the weights on rank 0 and "
            "pass them as `state_dict=`."
        )
    placement = Placement(tuple(tensor.ds_shape), start=start if count else 0)
    return Shard(data, placement, tensor.requires_grad, True, len(ranks) > 1, problem)


def _fsdp1(module: nn.Module) -> Iterator[tuple[nn.Module, str, Shard]]:
    handle = vars(module).get("_handle")
    flat = getattr(handle, "flat_param", None)
    if handle is None or flat is None:
        return
    sends = 0 in torch.distributed.get_process_group_ranks(handle.process_group)
    if not handle.uses_sharded_strategy:
        sends = torch.distributed.get_rank() == 0
    # From the first forward pass on, the parameter itself may be a gathered copy.
    local = getattr(flat, "_local_shard", flat).detach()
    originals = flat._params or [flat] * len(flat._param_infos)
    shards = {}
    for info, shape, held, original in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
    ):
        data, start = local[:0], 0
        if sends and held.in_shard:
            data = local[held.offset_in_shard : held.offset_in_shard + held.numel_in_shard]
            start = held.intra_param_start_idx
        placement = Placement(tuple(shape), start=start)
        shard = Shard(data, placement, original.requires_grad, True, handle.uses_sharded_strategy)
        shards[id(info.module), info.param_name] = shard
        yield info.module, info.param_name, shard
    for tie in flat._shared_param_infos:
        yield tie.module, tie.param_name, shards[id(tie.prim_module), tie.prim_param_name]
