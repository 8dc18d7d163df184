"""Decides the files' inputs from all the calls, and writes each call as the files would take it.

A tensor that any call has is an input, and so is a number that differs between calls. All else is
fixed as the example has it. A call counts as the files' own only if PyTorch gives the same outputs
for it in both forms.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot.nesting import children, leaves, map_tensors, rebuilt
from offramp_export.evidence.calls import Call, PlannedCall
from offramp_export.model.flat import Method, Outputs, copies
from offramp_export.model.signature import BoundCall, Tensors, parameters_of
from offramp_export.model.state import State
from offramp_export.reference import health
from offramp_export.reference.compare import Tolerance
from offramp_export.reference.eager import FirstCall
from offramp_export.reference.observe import Observation, address
from offramp_export.reference.values import stretched
from offramp_export.refusal import Refusal, some, summary

_MOST_SHAPES = 32
_CURE = "Pass the call that you want as the example, as in submit(model, args, kwargs)"


class Interface:
    def __init__(self, method: Method, calls: Sequence[Call], renamed: Mapping[str, str]) -> None:
        """The first call is the example. If the user wrote it, no recorded call has a say."""
        self._method, self._renamed = method, renamed
        self._parameters = parameters_of(method.model, method.name)
        self._deciding = [call for call in calls if call.is_written or not calls[0].is_written]
        self._passed = {name for call in self._deciding for name in self._bind(call).arguments}
        self.positional = max(len(call.arguments[0]) for call in self._deciding)

        example, *others = map(self._bound, self._deciding)
        for other in others:
            example = self._with_inputs_of(example, other)
        self.example = self._with_numbers_of(example, others)

    def tensors_of(self, call: Call) -> Tensors | None:
        """The call's inputs in the files' order, if it has them all."""
        with suppress(Refusal):
            given, lacking = self._given(self._bound(call))
            return None if lacking else copies(given.values())
        return None

    def planned(self, call: Call, first: FirstCall) -> PlannedCall:
        """Raises if the call has a say in the files, and they could not repeat it."""
        has_say = call in self._deciding
        try:
            bound = self._bound(call)
            is_example = _is_same_call(bound, self.example)
            with health.explaining_failures(self._method.name, call.name):
                outputs = first.outputs if is_example else self._outputs(bound)
        except Refusal as refusal:
            if has_say and not call.is_shortened:
                raise
            return call.left_out({}, refusal.message)
        if first.flat.kept:
            outputs = {path: outputs[path] for path in first.outputs if path in outputs}
        given, lacking = self._given(bound)
        differing = _differing(bound, self.example)
        if not differing:
            return call.planned(first.inputs if is_example else copies(given.values()), outputs)

        for filled, note in self._fillings(bound, lacking):
            tensors = copies((given | filled).values())
            with suppress(Exception):
                if Tolerance(first.tolerance.precision).is_close(outputs, first.run(tensors)):
                    return call.planned(tensors, outputs, note, is_filled=bool(filled))
        inputs = self.example.tensors().keys() | bound.tensors().keys()
        values = [name for name in differing if name not in inputs]
        values = self._telling(bound, values, first) if has_say else values
        if has_say and (values or not lacking):
            numbers = [name for name in differing if name in inputs]
            raise self._refusal(call, bound, values or numbers or differing)
        if not has_say and values:
            reason = f"It has another {some(values)} than the example."
            is_chosen = not any(_is_number(_values(bound).get(name)) for name in values)
            return call.left_out(outputs, reason, is_chosen=is_chosen and values == differing)
        if lacking:
            reason = f"The files always take {some(lacking)}, and nothing stands for its absence."
        else:
            reason = f"It has {some(differing)}, which the example lacks, and so do the files."
        return call.left_out(outputs, reason)

    def _bind(self, call: Call) -> BoundCall:
        return BoundCall.bind(self._parameters, *call.arguments)

    def _bound(self, call: Call) -> BoundCall:
        """With the default of each parameter that another call passes."""
        given, arguments = self._bind(call).arguments, {}
        for name, parameter in self._parameters.parameters.items():
            if name in given:
                arguments[name] = given[name]
            elif name in self._passed:
                arguments[name] = _default(parameter)
        return BoundCall(self._parameters, arguments, self._renamed)

    def _outputs(self, bound: BoundCall) -> Outputs:
        call = bound.with_tensors(list(bound.tensors().values()), self.positional)
        return self._method.outputs(call)

    def _telling(self, bound: BoundCall, names: Sequence[str], first: FirstCall) -> list[str]:
        """The plain arguments that change the call's result when they are as in the example."""
        ours, held = _values(self.example), dict(bound.named_leaves())

        def tell(*names: str) -> bool:
            with suppress(Exception):
                changed = _with_values(bound, {name: ours.get(name) for name in names})
                outputs = self._outputs(bound), self._outputs(changed)
                is_close = Tolerance(first.tolerance.precision).is_close(*outputs)
                return not (is_close and held.keys() >= set(names))
            return True

        if not tell(*names):
            return []
        return [name for name in names if tell(name)] or list(names)

    def _with_inputs_of(self, example: BoundCall, other: BoundCall) -> BoundCall:
        """The example, with the tensors that only the other call has."""
        if not (new := [name for name in other.tensors() if name not in example.tensors()]):
            return example
        problem = ""
        for fit in _fits([other.tensors()[name] for name in new], other, example):
            merged = replace(example, arguments=_merged(example.arguments, other.arguments, fit))
            try:
                self._outputs(merged)
                return merged
            except Exception as error:
                problem = problem or summary(error)
        raise Refusal(
            "bad_inputs",
            f"Some calls have {some(new)}, and with that beside the inputs of the others, "
            f"{self._method.name}() raises {problem}. A file takes one set of inputs. {_CURE}.",
        )

    def _with_numbers_of(self, example: BoundCall, others: Sequence[BoundCall]) -> BoundCall:
        """With a tensor for each number that differs, unless nothing reads it, as with ids."""
        if not (numbers := _varying_numbers([example, *others])):
            return example
        call = _with_values(example, numbers)
        method, arguments = (
            self._method,
            call.with_tensors([*call.tensors().values()], self.positional),
        )
        try:
            with State(method.model), Observation() as seen:
                method.results(
                    map_tensors(arguments, lambda t: t.clone() if t.dim() else t), nullcontext()
                )
        except Exception as error:
            with health.explaining_failures(method.name, "the example"):
                self._outputs(example)
            raise self._needs_tensor(list(numbers), f"raises {summary(error)}") from error
        return _with_values(example, {n: t for n, t in numbers.items() if address(t) in seen.read})

    def _needs_tensor(self, names: Sequence[str], problem: str) -> Refusal:
        return Refusal(
            "bad_inputs",
            f"The number {some(names)} differs between the calls, so the files must take it. But "
            f"given a tensor there, {self._method.name}() {problem}. Let it take one. Or fix the "
            f"number: {_CURE.lower()}.",
        )

    def _given(self, bound: BoundCall) -> tuple[dict[str, Tensor], list[str]]:
        """The files' inputs, with the example's in place of those that the call lacks."""
        values, given, lacking = _values(bound), {}, []
        for name, like in self.example.tensors().items():
            value = values.get(name)
            if _is_number(value) and not like.dim():
                value = torch.tensor(value, dtype=like.dtype)
            given[name] = value if isinstance(value, Tensor) else like
            lacking += [] if isinstance(value, Tensor) else [name]
        return given, lacking

    def _fillings(
        self, bound: BoundCall, lacking: Sequence[str]
    ) -> Iterator[tuple[dict[str, Tensor], str]]:
        """What may stand for the inputs that a call lacks, such as a first state of zeros."""
        if not lacking:
            yield {}, ""
            return
        likes, values = {name: self.example.tensors()[name] for name in lacking}, _values(bound)
        # States begin as zeros, and masks and factors are mostly ones.
        guesses = [0] * len(likes), [1] * len(likes), [int("mask" in name) for name in likes]
        for fit in _fits(list(likes.values()), self.example, bound):
            for guess in dict.fromkeys(map(tuple, guesses)):
                numbers = dict(zip(likes, guess, strict=True))
                numbers |= {name: values[name] for name in likes if _is_number(values.get(name))}
                filled = {name: torch.full_like(fit(likes[name]), n) for name, n in numbers.items()}
                notes = (f"{name!r} all {number}" for name, number in numbers.items())
                yield filled, f"With {' and '.join(notes)}."

    def _refusal(self, call: Call, bound: BoundCall, names: Sequence[str]) -> Refusal:
        if names[0] in self.example.tensors():
            return self._needs_tensor(names, "computes something else")
        ours, theirs = (_values(each).get(names[0]) for each in (self.example, bound))
        return Refusal(
            "bad_inputs",
            f"The argument {some(names)} changes the result, and a file can hold only one value of "
            f"it: it is {repr(theirs)[:80]} in {call.name}, and {repr(ours)[:80]} in "
            f"{self._deciding[0].name}. {_CURE}, with one job for each value that you serve.",
        )


def _default(parameter: inspect.Parameter) -> Any:
    empty: dict[Any, Any] = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}
    return empty.get(parameter.kind, parameter.default)


def _values(bound: BoundCall) -> dict[str, Any]:
    """None is what an entry that is left out usually is."""
    return {name: leaf for name, leaf in bound.named_leaves() if leaf is not None}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _differing(bound: BoundCall, example: BoundCall) -> list[str]:
    """The arguments that differ, but for tensors in both."""

    def forms(call: BoundCall) -> dict[str, str]:
        found = _values(call).items()
        return {name: "" if isinstance(leaf, Tensor) else repr(leaf) for name, leaf in found}

    ours, theirs = forms(example), forms(bound)
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _is_same_call(bound: BoundCall, example: BoundCall) -> bool:
    pairs = zip(bound.tensors().values(), example.tensors().values(), strict=False)
    return not _differing(bound, example) and all(a is b for a, b in pairs)


def _varying_numbers(calls: Sequence[BoundCall]) -> dict[str, Tensor]:
    """The first call's, each as a tensor that can hold the others' too."""
    first, *others = map(_values, calls)
    is_double = any(tensor.dtype == torch.float64 for tensor in calls[0].tensors().values())
    real, numbers = torch.float64 if is_double else torch.float32, {}
    for name, value in first.items():
        values = [each[name] for each in (first, *others) if name in each]
        if all(map(_is_number, values)) and len(set(values)) > 1:
            is_whole = all(type(each) is int for each in values)
            numbers[name] = torch.tensor(value, dtype=torch.int64 if is_whole else real)
    return numbers


def _with_values(call: BoundCall, values: Mapping[str, Any]) -> BoundCall:
    names = (name for name, _ in call.named_leaves())

    def changed(node: Any) -> Any:
        if (inside := children(node)) is None:
            return values.get(next(names), node)
        return rebuilt(node, {step: changed(child) for step, child in inside})

    return replace(call, arguments=changed(call.arguments))


def _merged(ours: Any, theirs: Any, fit: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(ours, Tensor) or not any(isinstance(leaf, Tensor) for _, leaf in leaves(theirs)):
        return ours
    if (own := children(ours)) is None or (other := children(theirs)) is None:
        return map_tensors(theirs, fit)
    found = dict(own)
    return rebuilt(ours, found | {step: _merged(found.get(step), c, fit) for step, c in other})


def _fits(
    tensors: Sequence[Tensor], source: BoundCall, target: BoundCall
) -> Iterator[Callable[[Tensor], Tensor]]:
    """Ways to give one call's tensors the sizes of another, judged by the tensors that both have.

    A size may equal the batch's by chance, so each change is also tried without.
    """
    ours, theirs = source.tensors(), target.tensors()
    shared = [(ours[name].shape, theirs[name].shape) for name in ours if name in theirs]
    moves = dict.fromkeys(pair for shapes in shared for pair in zip(*shapes, strict=False))
    sizes = {(dim, size) for tensor in tensors for dim, size in enumerate(tensor.shape)}
    changes = [(dim, a, b) for a, b in moves if a != b for dim, size in sorted(sizes) if size == a]
    subsets = (s for n in range(len(changes), -1, -1) for s in itertools.combinations(changes, n))
    for subset in itertools.islice(subsets, _MOST_SHAPES):
        new = {(dim, old): size for dim, old, size in subset}
        yield lambda t, new=new: stretched(
            t, [new.get(each, each[1]) for each in enumerate(t.shape)]
        )  # type: ignore[misc]
