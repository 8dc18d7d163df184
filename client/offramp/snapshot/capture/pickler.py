"""The pickler: sends each kind of object to what knows how to reduce it."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import io
import marshal
import os
import sys
import types
import typing
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any

import cloudpickle
import torch
from torch import nn

from offramp.errors import CaptureError
from offramp.snapshot import accelerators, interception
from offramp.snapshot.capture import patches, selection, settings
from offramp.snapshot.capture.code import CodeReducer, Reduced, cell_contents
from offramp.snapshot.capture.layer_cache import LayerCache, PickledLayers
from offramp.snapshot.capture.modules import ModuleReducer, is_ordinary, is_training_hook
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.capture.sources import Sources
from offramp.snapshot.capture.stand_ins import StandIns
from offramp.snapshot.format import tree
from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.memo import per_class
from offramp.snapshot.origin import import_path, is_importable, is_user_globals, is_user_module
from offramp.snapshot.rebuild import absent, makers
from offramp.snapshot.weights import quantized
from offramp.snapshot.weights.collecting import Weights, check_copyable, is_dense
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.sharding import Shard

_PROTOCOL = 5
_PLAIN = frozenset({selection.Reduction, OrderedDict, torch.Size, torch.dtype, torch.device})
_BARE: dict[type, type | None] = {torch.Tensor: None, nn.Parameter: nn.Parameter}
_BAGS = (argparse.Namespace, types.SimpleNamespace)
_LRU_CACHE = type(functools.cache(len))
_SINGLETONS = {
    id(getattr(module, name)): (module, name)
    for module, name in (
        (dataclasses, "MISSING"),
        (dataclasses, "KW_ONLY"),
        (os, "environ"),  # By value, it would take every secret of the process along.
        (os, "environb"),
        (sys, "stdout"),
        (sys, "stderr"),
    )
}


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Good for one model, once. cloudpickle supplies the interpreter's odd types."""

    def __init__(
        self, reach: Reach, sources: Sources, weights: Weights, inventory: Inventory
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=_PROTOCOL)
        shards = inventory.shards
        self._selector = selection.Selector(
            reach, on_accelerator=_is_on_accelerator(inventory, weights)
        )
        self._sources = sources
        self._inventory = inventory
        self._weights = weights
        self._shards = shards
        self.code = CodeReducer(self._selector, sources)
        self.stand_ins = StandIns(inventory, weights)
        self._modules = ModuleReducer(self._selector, self.code, shards, self.stand_ins)
        self.extras: dict[str, torch.Tensor] = {}
        self._cached: PickledLayers | None = None
        self._settings = settings.SettingsRecorder()

    def dump_model(self, model: nn.Module, inputs: Inputs, layer_cache: LayerCache) -> bytes:
        """Pickles that share their memo, in the order in which `rebuild` reads them."""
        self._use_cache(layer_cache)
        extra_states = self._weights.extra_states
        self.dump((model, inputs.to_fields(), extra_states, torch.get_default_dtype()))
        reach = self._selector.reach
        hooks = [entry for entry in patches.global_hooks() if not is_training_hook(entry[-1])]
        for entries in (patches.patches(self.code.library_classes, reach), hooks):
            self.dump(entries)
            self._settings.note(None, (entries,))
        return self._file.getvalue()

    def _use_cache(self, layer_cache: LayerCache) -> None:
        reach, weights, inventory = self._selector.reach, self._weights, self._inventory

        def dump(contents: list[Any]) -> tuple[bytes, settings.Values]:
            pickler = ModelPickler(reach, self._sources, weights, inventory)
            pickler.dump(contents)
            return pickler._file.getvalue(), pickler._settings.values

        self._cached = layer_cache.get(inventory, weights, self._selector, dump)
        for cls in self._cached.classes if self._cached else ():
            self.code.note_class(cls)

    @property
    def doubtful(self) -> dict[str, int]:
        return self._selector.doubtful

    def all_settings(self) -> settings.ModelSettings:
        of_cached = self._cached.settings if self._cached else {}
        groups = self._settings.values, of_cached, settings.variables()
        return settings.ModelSettings(groups, self._selector.reach)

    def reducer_override(self, value: Any) -> Any:
        reduced = self._reduce(value)
        if type(reduced) is tuple and len(reduced) > 2:
            self._settings.note(value, reduced[2])
        return reduced

    def _reduce(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return NotImplemented
        if self._cached and id(value) in self._cached.indices:
            return self._cached.reduce(value)
        if cls in _BARE and (key := self._weights.keys.get(id(value))) and not vars(value):
            return makers.weight, (key, _BARE[cls], value.requires_grad)
        if is_ordinary(cls):
            return self._modules.reduce(value) or self._object(value)
        if issubclass(cls, (torch.Tensor, Shard)):
            return self._tensor(value)
        if issubclass(cls, type):
            return self._class(value)
        if cls is types.FunctionType:
            return self._function(value)
        if id(value) in _SINGLETONS:
            return getattr, _SINGLETONS[id(value)]
        if selection.is_training_only(cls):
            maker = absent.left_module if issubclass(cls, nn.Module) else absent.left_behind
            return maker, (selection.why_training_only(cls),)
        if issubclass(cls, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
            return self._script(value)
        if issubclass(cls, types.ModuleType):
            return self.code.module(value)
        return _machinery(value) or self._object(value)

    def _class(self, cls: type) -> Any:
        if cls.__module__ == "builtins":
            return super().reducer_override(cls)
        is_native = not cls.__flags__ & (1 << 9)  # Py_TPFLAGS_HEAPTYPE
        if is_native or is_importable(cls):
            self.code.note_library(cls.__module__)
            return NotImplemented
        if path := import_path(cls):
            return getattr, (sys.modules[path[0]], path[1])
        # Liger gives its own class the name of one that the model may have been built from.
        present = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None)
        if accelerators.is_theirs(present) and not is_user_module(cls.__module__):
            return getattr, (sys.modules[cls.__module__], cls.__qualname__)
        return self.code.cls(cls)

    def _function(self, function: types.FunctionType) -> Any:
        if intercepted := interception.original(function):
            return makers.same, (intercepted,)
        if is_importable(function) and not is_user_module(function.__globals__.get("__name__")):
            self.code.note_library(function.__module__)
            return NotImplemented
        compiled = vars(function).get("_torchdynamo_orig_callable")
        if compiled is not None and not is_user_globals(function.__globals__):
            return makers.same, (compiled,)
        return self.code.function(function)

    def _tensor(self, tensor: Any) -> Reduced:
        key = self._weights.keys.get(id(tensor)) or self._weights.keys.get(
            id(self._shards.of(tensor))
        )
        if isinstance(self._shards.of(tensor), Shard):
            shard = self._shards.of(tensor)
            if key is None:
                return absent.left_behind, ("a sharded tensor outside the state dict",)
            return makers.weight, (
                key,
                nn.Parameter if shard.is_parameter else None,
                shard.requires_grad,
            )

        cls = None if type(tensor) is torch.Tensor else type(tensor)
        if key is not None and accelerators.is_theirs(cls):
            return makers.weight, (key, nn.Parameter, tensor.requires_grad)
        if key is not None:
            reduced: Reduced = makers.weight, (key, cls, tensor.requires_grad)
        elif tensor.is_meta:
            raise CaptureError(
                f"The model has a tensor of shape {list(tensor.shape)} on the meta device that no "
                "state dict holds, such as a buffer that is not persistent. Give it real values, "
                "or have the worker build the model, with `architecture=`."
            )
        elif tensor.is_quantized:
            return makers.quantized, (quantized.parts_of(tensor),)
        elif is_dense(tensor):
            requires_grad = isinstance(tensor, nn.Parameter) and tensor.requires_grad
            reduced = makers.extra, (self._add_extra(tensor), cls, requires_grad)
        else:
            return makers.extra_tree, (tree.encode(tensor, "", self._add_extra),)
        marks = {
            name: mark
            for name, mark in vars(tensor).items()
            if self._selector.reach.mentioned(name)
        }
        return (*reduced, marks, None, None, makers.fill_attributes) if marks else reduced

    def _add_extra(self, tensor: torch.Tensor, _path: str = "") -> str:
        check_copyable(tensor, f"A tensor of shape {list(tensor.shape)}")
        key = str(len(self.extras))
        self.extras[key] = tensor
        return key

    def _script(self, script: Any) -> Reduced:
        if isinstance(script, torch.jit.ScriptFunction):
            return makers.script_function, (script.name, script.save_to_buffer({}))
        saved = io.BytesIO()
        torch.jit.save(script, saved)
        state = dict(script.state_dict(keep_vars=True))
        return makers.script_module, (saved.getvalue(), state)

    def _object(self, value: Any) -> Any:
        """Whatever pickle would do, but what cannot be pickled stays behind and stops nothing."""
        cls = type(value)
        try:
            reducer = self.dispatch_table.get(cls)
            reduced = reducer(value) if reducer else value.__reduce_ex__(_PROTOCOL)
        except Exception as error:
            reason = f"a {cls.__qualname__}, which cannot be pickled ({error})"
            return absent.left_behind, (reason,)
        if isinstance(reduced, str):
            if is_user_module(getattr(value, "__module__", None)):
                return absent.left_behind, (f"{reduced}, which can be pickled only by its name",)
            return reduced
        if _is_bag(cls) and len(reduced) > 2 and type(reduced[2]) is dict:
            return (*reduced[:2], self._selector.select(cls.__name__, reduced[2]), *reduced[3:])
        return reduced


def _is_on_accelerator(inventory: Inventory, weights: Weights) -> bool:
    own: Iterable[Any] = inventory.state.values()
    if not inventory.is_plain:
        own = filter(is_dense, (v.data if isinstance(v, Shard) else v for v in own))
    elsewhere = filterfalse(attrgetter("is_cpu"), chain(weights.tensors.values(), own))
    return not all(tensor.is_meta for tensor in elsewhere)


def _machinery(value: Any) -> Reduced | None:
    """The parts of functions and classes that pickle, or cloudpickle, would get wrong or refuse."""
    cls = type(value)
    if cls is types.CodeType:  # cloudpickle would drop the file's name.
        return marshal.loads, (marshal.dumps(value),)
    if cls is typing.ForwardRef:  # It would take its module's globals along.
        return cls, (value.__forward_arg__,)
    if cls is types.CellType:
        return makers.cell, (), cell_contents(value), None, None, makers.fill_cell
    if cls is _LRU_CACHE and not is_importable(value):
        return makers.lru_cache, (value.__wrapped__, value.cache_parameters())
    if cls is functools.cached_property:
        return makers.cached_property, (value.func, value.attrname)
    if cls is weakref.ref and isinstance(target := value(), nn.Module):
        return weakref.ref, (target,)
    if (
        issubclass(cls, enum.Enum)
        and is_user_module(cls.__module__)
        and value.name in cls.__members__
    ):
        own = {name: item for name, item in vars(value).items() if not name.endswith("_")}
        return getattr, (cls, value.name), own, None, None, makers.fill_attributes
    if issubclass(cls, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return makers.operator, (str(value),)
    return None


@per_class
def _is_bag(cls: type) -> bool:
    """Whether only the user's code reads the attributes, so that their names tell which matter."""
    return cls in _BAGS or all(is_user_module(base.__module__) for base in cls.__mro__[:-1])
