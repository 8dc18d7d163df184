"""The model as every artifact presents it: flat tensors in, flat tensors out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offramp.snapshot.nesting import Steps, dotted, leaves, map_tensors
from offramp.snapshot.weights.wrappers import inner_module, located
from offramp_export.model.on_worker import OnWorker
from offramp_export.model.signature import BoundCall, Tensors, name_outputs
from offramp_export.model.state import State
from offramp_export.refusal import Refusal

PREFIX = "model."
"""What `FlatModel` puts before the names of the model's tensors."""

Watcher = Callable[[Tensors], AbstractContextManager[Any]]

_NUMBERS = (
    ((bool, torch.SymBool), torch.bool),
    ((int, torch.SymInt), torch.int64),
    ((float, torch.SymFloat), torch.float32),
)


Outputs = dict[str, Tensor]
"""By their keys, fields and indices within a result, dotted."""


@dataclass(frozen=True)
class Method:
    """A model's method, called with its own arguments."""

    model: nn.Module
    name: str
    upcast: bool = False

    @staticmethod
    def at(model: nn.Module, path: str, *, upcast: bool = False) -> Method:
        """A model's method or submodule."""
        try:
            owner, name = located(model, path)
        except AttributeError:
            message = f"{type(model).__name__} has no method or submodule {path!r} to export."
            raise Refusal("bad_options", message) from None
        return Method(inner_module(owner), name, upcast)

    def results(self, call: Any, around: AbstractContextManager[Any]) -> dict[Steps, Any]:
        # Calling the module itself runs its hooks.
        function = self.model if self.name == "forward" else getattr(self.model, self.name)
        with around, OnWorker(upcast=self.upcast):
            result = function(*call[0], **call[1])
        return {steps: leaf for steps, leaf in leaves(result) if is_output(leaf)}

    def run(self, call: Any) -> Outputs:
        """The tensors and numbers that it returns."""
        found = self.results(map_tensors(call, lambda tensor: copies([tensor])[0]), nullcontext())
        kept = {s: leaf for s, leaf in found.items() if isinstance(leaf, Tensor | int | float)}
        tensors = copies(_as_tensor(steps, leaf) for steps, leaf in kept.items())
        return dict(zip(map(dotted, kept), tensors, strict=True))

    def outputs(self, call: Any) -> Outputs:
        """The same, and it leaves the model as it was."""
        with State(self.model):
            return self.run(call)


class FlatModel(nn.Module):
    def __init__(
        self, model: nn.Module, method: str, call: BoundCall, positional: int, upcast: bool
    ) -> None:
        super().__init__()
        self.training = False
        self.model = model
        self.method = method
        self.call = call
        self.positional = positional
        self.upcast = upcast
        self.kept: dict[Steps, str] = {}
        """The outputs to return, with their names. With none, all are."""
        self._watcher: Watcher = nullcontext
        self.register_state_dict_post_hook(_drop_extra_state)  # type: ignore[no-untyped-call]

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        """Run each call inside `watcher`, which gets the tensors that an exporter passes."""
        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = nullcontext

    def forward(self, *tensors: Tensor) -> Tensor | Tensors:
        outputs = tuple(self.outputs_by_path(*tensors).values())
        return outputs[0] if len(outputs) == 1 else outputs

    def keep(self, names: Sequence[str]) -> None:
        """From now on return only these outputs. A name also covers those inside it."""
        with State(self.model):
            paths = list(self._results(*(t.clone() for t in self.call.tensors().values())))
        own = dict(zip(paths, name_outputs(paths, None, list(self.call.tensors())), strict=True))
        for name in names:
            if not (found := {p: n for p, n in own.items() if f"{n}.".startswith(f"{name}.")}):
                listed = ", ".join(own.values())
                raise Refusal("bad_options", f"`outputs` names {name!r}, and they are: {listed}.")
            self.kept |= found

    def outputs_by_path(self, *tensors: Tensor) -> dict[Steps, Tensor]:
        found = self._results(*tensors)
        return {path: _as_tensor(path, found[path]) for path in self.kept or found if path in found}

    def _results(self, *tensors: Tensor) -> dict[Steps, Any]:
        call = self.call.with_tensors(tensors, self.positional)
        return Method(self.model, self.method, self.upcast).results(call, self._watcher(tensors))


def copies(tensors: Iterable[Tensor]) -> Tensors:
    """Models may write to their inputs, and may return views of their own buffers."""
    return tuple(tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors)


def is_output(leaf: Any) -> bool:
    is_cache = type(leaf).__module__.startswith("transformers") and "Cache" in type(leaf).__name__
    return not (leaf is None or isinstance(leaf, str) or is_cache)


def as_tuple(outputs: Any) -> Tensors:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def plain(tensor: Tensor) -> Tensor:
    """A tensor as an artifact has it, without a class that only labels it, such as fastai's."""
    is_label = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if type(tensor) is Tensor or isinstance(tensor, nn.Parameter) or not is_label:
        return tensor
    return Tensor.as_subclass(tensor, Tensor)


def _as_tensor(steps: Steps, leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return plain(leaf)
    for kinds, dtype in _NUMBERS:
        if isinstance(leaf, kinds):
            return torch.scalar_tensor(leaf, dtype=dtype)  # type: ignore[arg-type]
    where = f" as {dotted(steps)!r}" if steps else ""
    raise Refusal(
        "bad_outputs",
        f"The model returns a {type(leaf).__name__}{where}, and an artifact can return only "
        "tensors. Return the tensors inside it, or name a method that does with method=.",
    )


def _drop_extra_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    # Exporters take every entry of a state dict for a weight.
    for key in [key for key in state if key.endswith("._extra_state")]:
        del state[key]
