"""Records one call of a live model. The copies stay on their devices, so nothing waits for one."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from offramp.snapshot import accelerators, labels
from offramp.snapshot.capture.reach import names_in
from offramp.snapshot.format.description import Sample, SampleOutput
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.format.samples import (
    TF32_BITS,
    RecordedCall,
    batch_size,
    mantissa_bits,
    thinned,
)
from offramp.snapshot.nesting import Steps, children, dotted, leaves, map_tensors, rebuilt
from offramp.snapshot.origin import package_of
from offramp.snapshot.rebuild.absent import left_behind
from offramp.snapshot.weights.checksum import Checksums
from offramp.snapshot.weights.collecting import is_dense
from offramp.snapshot.weights.inventory import Inventory
from offramp.snapshot.weights.wrappers import inner_module, located

_MOST_OUTPUT_ELEMENTS = 2**17
_NUMBERS = (type(None), bool, int, float)
_FLAGS = (*_NUMBERS, str, torch.dtype)
_FLAG_TYPES = frozenset(_FLAGS)
_TEXT = left_behind(
    "text or an object inside a recorded batch, which stays on the training node. If the model "
    "needs it, pass an example to submit()"
)


class Unrecordable(Exception):
    """Its text completes the sentence "A call was not recorded because ..."."""


Shapes = tuple[tuple[Steps, torch.Size], ...]
Attributes = dict[tuple[str, str], Any]
"""The flags and numbers on a model's modules, such as a temperature."""


@dataclass(frozen=True, eq=False)
class Recording:
    recorded: RecordedCall
    checksums: Checksums | None = None
    attributes: Attributes = dataclasses.field(default_factory=dict)
    """But for those that the call itself changed."""

    @staticmethod
    def of(recorded: RecordedCall, now: Inventory, before: Attributes | None = None) -> Recording:
        if not recorded.outputs:
            return Recording(recorded)
        steady = dict(attributes_of(now).items() & (before or {}).items())
        return Recording(recorded, Checksums.of(now), steady)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.recorded.tensors, *self.recorded.outputs))

    def inputs_only(self) -> Recording:
        return Recording(self.recorded.inputs_only())

    def changed(self, attributes: Attributes) -> tuple[str, ...]:
        """The names of those that the model had at the call, and has other values for now."""
        return tuple(
            sorted({name for (_, name), _ in self.attributes.items() - attributes.items()})
        )

    def for_snapshot(self, attributes: Attributes) -> RecordedCall:
        if self.checksums is None:
            return self.recorded
        changed = self.changed(attributes)
        sample = msgspec.structs.replace(self.recorded.sample, changed_attributes=changed)
        return dataclasses.replace(self.recorded, sample=sample, checksums=self.checksums.table())


class Recorder:
    """Copies the inputs before a call, which may change them, and the rest after it."""

    def __init__(self, model: nn.Module, call: Call, max_bytes: int, aim_bytes: int) -> None:
        """A batch past `aim_bytes` is shortened, and one row past `max_bytes` is refused."""
        tensors = RecordedCall(call).tensors
        self._model = model
        self._autocast = _autocast_dtypes([*tensors, *itertools.islice(model.parameters(), 1)])
        self._batch = batch_size(tensors)
        size = sum(tensor.nbytes for tensor in tensors)
        self._rows = min(self._batch, max(1, self._batch * aim_bytes // max(size, 1)))
        call = without_text(call, model)
        if self._rows < self._batch:
            call = RecordedCall(call).first_rows(self._rows).call
        self._room = max_bytes - sum(tensor.nbytes for tensor in RecordedCall(call).tensors)
        if self._room < 0:
            raise Unrecordable("one row of it is larger than what is left of `max_bytes`")
        self._output_bytes = min(self._room, aim_bytes)
        self._call: Call = map_tensors(call, self._copy)

    def recorded(
        self, method: str, result: Any, label_names: Collection[str], *, in_float32: bool = False
    ) -> RecordedCall:
        call, (owner, method) = self._call, located(self._model, method)
        model = inner_module(owner)
        if any(call) and (plain := labels.for_logits(model, method, call, result)):
            return RecordedCall(plain, Sample(is_shortened=self._rows < self._batch))
        names = labels.suspected(model, method, call, result, label_names) if any(call) else ()
        sample = Sample(is_shortened=self._rows < self._batch, labels=names)
        if not (found := self._outputs(result)):
            return RecordedCall(call, sample)
        most = min(_MOST_OUTPUT_ELEMENTS, self._output_bytes // 8 // len(found))
        described = tuple(
            SampleOutput(path, tuple(output.shape), _stride(output, most))
            for path, output in found.items()
        )
        outputs = [thinned(found[each.path], each.stride).clone() for each in described]
        if sum(output.nbytes for output in outputs) > self._room:
            return RecordedCall(call, sample)
        bits = _mantissa_bits(Inventory.of(self._model), outputs, self._autocast, in_float32)
        sample = msgspec.structs.replace(sample, outputs=described, mantissa_bits=bits)
        return RecordedCall(call, sample, outputs)

    def _copy(self, tensor: Tensor) -> Tensor:
        # Under autocast, half precision may come from an earlier layer. The worker has none.
        dtype = torch.float32 if tensor.dtype in self._autocast else tensor.dtype
        return tensor.detach().to(dtype, copy=True)

    def _outputs(self, result: Any) -> dict[str, Tensor]:
        found = {
            dotted(steps): leaf.detach() if _is_plain(leaf) else torch.tensor(leaf, device="cpu")
            for steps, leaf in leaves(result)
            if _is_plain(leaf) or type(leaf) in (bool, int, float)
        }
        if self._rows == self._batch:
            return found
        # The first rows alone would give other scores for pairs of rows, as CLIP's are. With no
        # outputs, `submit` runs those rows once, which it cannot do to a sharded model.
        has_pairs = any(t.shape == (self._batch, self._batch) for t in found.values())
        if has_pairs and not Inventory.of(self._model).is_sharded:
            return {}
        return {path: t[: self._rows] for path, t in found.items() if t.shape[:1] == (self._batch,)}


def forms_of(call: Call) -> dict[Steps, Any]:
    """By its place, all of each argument but a tensor's sizes and values, and a batch's text."""
    forms: dict[Steps, Any] = {(): (len(call[0]), *sorted(call[1]))}
    for steps, leaf in leaves(call):
        if isinstance(leaf, Tensor):
            forms[steps] = leaf.dtype, leaf.dim()
        elif isinstance(leaf, (*_NUMBERS, np.number)):
            forms[steps] = repr(leaf) if leaf is None or type(leaf) is bool else float(leaf)
        elif len(steps) == 2 or (isinstance(leaf, str) and isinstance(steps[-1], str)):
            forms[steps] = repr(leaf) if isinstance(leaf, (*_FLAGS, enum.Enum)) else type(leaf)
    return forms


def shapes_of(call: Call) -> Shapes:
    return tuple((steps, leaf.shape) for steps, leaf in leaves(call) if isinstance(leaf, Tensor))


def attributes_of(inventory: Inventory) -> Attributes:
    return {
        (prefix, name): value
        for prefix, module in inventory.modules.items()
        for name, value in vars(module).items()
        if type(value) in _FLAG_TYPES and name != "training"
    }


def is_step_of_generation(call: Call) -> bool:
    return any(
        type(each).__name__.endswith("Cache") and package_of(type(each)) == "transformers"
        for each in call[1].values()
    )


def check_recordable(call: Call) -> None:
    tensors = RecordedCall(call).tensors
    if not tensors:
        raise Unrecordable("it has no tensor")
    if not all(map(_is_plain, tensors)):
        raise Unrecordable("one of its tensors is sparse, sharded or of a special class")
    for value in (*call[0], *call[1].values()):
        if (
            not isinstance(value, (Tensor, *_FLAGS, enum.Enum, np.generic))
            and children(value) is None
        ):
            raise Unrecordable(f"one of its arguments is a {type(value).__name__}")


def _is_plain(value: Any) -> bool:
    if not is_dense(value) or value.is_nested or value.is_meta:
        return False
    return type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def without_text(call: Call, model: nn.Module) -> Call:
    """An argument that is a string is a flag. Text inside a batch is data: captions, file names.

    A lone word there is a setting if the model has it too, as in its code or as a key.
    """

    def cleaned(argument: Any) -> Any:
        if (inside := children(argument)) is None:
            return argument.item() if isinstance(argument, np.generic) else argument
        return rebuilt(argument, {step: kept(step, child) for step, child in inside})

    def kept(step: Any, node: Any) -> Any:
        if type(node) is str and isinstance(step, str) and _has_word(model, node):
            return node
        found = [leaf for _, leaf in leaves(node)]
        if found and not any(isinstance(leaf, (Tensor, *_NUMBERS, np.number)) for leaf in found):
            return _TEXT
        return cleaned(node)

    return tuple(map(cleaned, call[0])), {name: cleaned(each) for name, each in call[1].items()}


def _has_word(model: nn.Module, word: str) -> bool:
    return word.isidentifier() and any(
        any(word in names_in(cls) for cls in type(module).__mro__[:-2])
        or any(type(each) is dict and word in each for each in vars(module).values())
        for module in model.modules()
    )


def _stride(output: Tensor, most: int) -> int:
    """Odd, so that it visits every column of an output whose last axis is even."""
    return math.ceil(output.numel() / max(most, 1)) | 1


def _autocast_dtypes(tensors: list[Tensor]) -> set[torch.dtype]:
    kinds = filter(torch.amp.is_autocast_available, {tensor.device.type for tensor in tensors})
    return {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}


def _mantissa_bits(
    inventory: Inventory, outputs: list[Tensor], autocast: set[torch.dtype], in_float32: bool
) -> int:
    tensors = (*outputs, *(v for v in inventory.state.values() if hasattr(v, "dtype")))
    dtypes = {tensor.dtype for tensor in tensors} - ({torch.bfloat16} if in_float32 else set())
    dtypes |= {*autocast, *inventory.shards.compute_dtypes}
    # Accelerate's autocast is inside `forward`, and converts the outputs back to float32.
    if any("_original_forward" in vars(module) for module in inventory.modules.values()):
        dtypes.add(torch.bfloat16)
    classes = set(map(type, inventory.modules.values()))
    bits = min([mantissa_bits(dtypes), *accelerators.mantissa_bits(classes)])
    return bits if all(output.is_cpu for output in outputs) else min(bits, TF32_BITS)
