"""What a callback exports: which module, with which inputs, and what it computed for them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from offramp.errors import UsageError
from offramp.integrations.averaging import ValidatedWeights
from offramp.snapshot.capture.selection import is_training_only
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.interception import Around, Interception
from offramp.snapshot.weights import sharding, wrappers
from offramp.submit.calls import After, Observer
from offramp.submit.example import run_example
from offramp.submit.recording import is_step_of_generation
from offramp.submit.watching import Samples

log = logging.getLogger("offramp")

_LOOKS = 2
"""At how many of a validation's first calls the weights are read, to see if they were swapped."""


class Source:
    """Observes a model for the length of one training."""

    def __init__(
        self,
        root: nn.Module,
        samples_of: Callable[[nn.Module], Samples],
        parts: Sequence[Samples] | None,
        *,
        example: Call | None,
        converts: bool,
        runs_example: bool,
        is_sharded: bool,
        may_choose_child: bool,
        labels: Collection[str],
    ) -> None:
        """`parts` are those that have no example. It is None if the model is exported whole."""
        self.weights = ValidatedWeights(root)
        self.is_validating = False
        self._root = root
        self._samples_of = samples_of
        self._example = example
        self._records = converts and example is None
        self._runs_example = converts and runs_example
        self._is_sharded = is_sharded
        self._labels = labels
        self._children = _children(root)
        self._may_choose_child = may_choose_child and self._records
        self._called: dict[nn.Module, None] = {}
        self._has_validated = False
        self._looks_left = 0
        self._seen: list[dict[str, int]] = []
        self._has_result = False
        self._said: set[str] = set()
        self._interceptions: list[Interception] = []
        self._observer = Observer(self._before_call)
        self._observer.sees_training = self._records
        self._observer.add(root, samples_of(root).method)
        for child in self._children:
            self._observer.add(child)
        self._has_parts = parts is not None
        self._parts = {each: Observer(partial(self._before_part, each)) for each in parts or ()}
        self._validated: set[Samples] = set()
        self._fresh: set[Samples] = set()
        """The parts that this validation has called."""
        for samples, observer in self._parts.items() if self._records else ():
            observer.sees_training = True
            observer.add(root, samples.method)

    def close(self) -> None:
        for observer in (self._observer, *self._parts.values()):
            observer.remove()
        for interception in self._interceptions:
            interception.remove()

    def intercept(self, module: nn.Module, name: str, around: Around) -> None:
        """Until `close`."""
        self._interceptions.append(Interception(module, name, around))

    @property
    def has_inputs(self) -> bool:
        if not self._records or (self._has_parts and not self._parts):
            return True
        return any(self._parts) if self._has_parts else bool(self._called)

    def model(self) -> nn.Module:
        """The module to export. Raises if the calls that were seen do not single one out."""
        if not self._records or self._has_parts or self._root in self._called:
            return self._root
        name = type(wrappers.inner_module(self._root)).__name__
        called = [self._children[child] for child in self._called]
        if len(called) == 1 and self._may_choose_child:
            return next(iter(self._called))
        seen = f"calls {' and '.join(called)}, but never" if called else "never calls"
        raise UsageError(
            f"ExportCallback cannot tell what to export: the step {seen} {name} itself. Name the "
            "module with `submodule=`, pass `example_inputs=`, or store the weights alone with "
            "formats=()."
        )

    def begin_validation(self, *, is_exported: bool) -> None:
        self.is_validating, self._has_result = True, False
        self._looks_left, self._seen = _LOOKS if is_exported else 0, []
        self.weights.reset()
        self._fresh.clear()
        for samples in (*map(self._samples_of, self._called), *self._parts):
            samples.end_round()

    def after_step(self) -> None:
        """The weights have changed, so whatever a validation showed is past."""
        self.is_validating = self._has_result = self._observer.sees_training = False
        self.weights.reset()
        self._fresh.clear()
        for observer in self._parts.values():
            observer.sees_training = False

    def of_model(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Of tensors under the root's keys, those of `model()`, under its own."""
        prefix = "" if self.model() is self._root else f"{self._children[self.model()]}."
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    def ensure_result(self) -> None:
        """Run the example now, unless a validation has given a result for these weights."""
        model = self.model()
        for samples in self._parts if self._runs_example and not self._is_sharded else ():
            if samples and samples not in self._fresh:
                run_example(model, samples, None, alone=True)  # `submit` says why, if it fails.
        if self._has_parts and (all(self._parts) or not (self._example or self._samples_of(model))):
            return
        # Only the root of a sharded model, or a unit of it, can be called by itself.
        has_result = self._has_result and (not self._records or self._samples_of(model).has_outputs)
        if has_result or (self._is_sharded and not sharding.is_unit(type(model))):
            return
        self._run_example(model)

    def _before_call(self, module: nn.Module, call: Call) -> After | None:
        if is_step_of_generation(call):
            return None
        is_validation = self.is_validating and not wrappers.inner_module(module).training
        if is_validation and self._looks_left:
            self._look()
        if not self._records or not (is_validation or self._observer.sees_training):
            return None
        if is_validation and not self._has_validated:  # Its calls outrank those of training.
            for earlier in self._called:
                self._samples_of(earlier).clear()
            self._called.clear()
            self._has_validated, self._observer.sees_training = True, False
        self._called[module] = None
        samples = self._samples_of(module)
        samples.labels = self._labels
        self._has_result = is_validation
        return samples.offer(module, call)

    def _before_part(self, samples: Samples, root: nn.Module, call: Call) -> After | None:
        observer, (owner, _) = self._parts[samples], wrappers.located(root, samples.method)
        if self.is_validating and not wrappers.inner_module(owner).training:
            if self._looks_left:
                self._look()
            if samples not in self._validated:  # Its calls outrank those of training.
                samples.clear()
            self._validated.add(samples)
            self._fresh.add(samples)
            observer.sees_training = False
        elif not observer.sees_training:
            return None
        samples.labels = self._labels
        return samples.offer(root, call)

    def _look(self) -> None:
        self._looks_left -= 1
        now = self.weights.look()
        is_first, is_new = not self._seen, now not in self._seen
        self._seen.append(now)
        if is_new and not is_first:
            self._say(
                "a validation ran with two sets of weights. Those that were swapped in, such as an "
                "average, are exported. Monitor the metric that they earn."
            )
        # The ranks of a sharded model must agree on running it, and each sees only its own shards.
        is_due = is_first if self._is_sharded else is_new and now == self.weights.validated
        if self._example is not None and is_due:
            self._run_example(self._root)

    def _run_example(self, model: nn.Module) -> None:
        self._has_result = True
        if not self._runs_example:
            return
        samples = self._samples_of(model)
        if problem := run_example(model, samples, self._example, alone=not self._is_sharded):
            self._say(f"exports cannot be compared with this model's own outputs: {problem}.")

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("Offramp: %s", text)


def _children(root: nn.Module) -> dict[nn.Module, str]:
    """Those that could be the model, each with its name."""
    return {
        child: name
        for name, child in wrappers.inner_module(root).named_children()
        if not (isinstance(child, _Loss | torch.jit.ScriptModule) or is_training_only(type(child)))
        and next(child.parameters(), None) is not None
    }
