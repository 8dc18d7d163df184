"""The flat tensors that every artifact takes and returns: their names, shapes and axes."""

from __future__ import annotations

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offramp.snapshot.nesting import Steps, dotted, leaves, map_tensors
from offramp.snapshot.options import Axis
from offramp.snapshot.signatures import signature_of
from offramp_export.manifest import Port
from offramp_export.refusal import Refusal

Tensors = tuple[Tensor, ...]
Sizes = Mapping[str, int]
"""A size for each dynamic axis, by name."""

_VARIADIC = [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. A name in its shape is a dynamic axis."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...]

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)

    def describe(self) -> Port:
        return Port(self.name, str(self.dtype).removeprefix("torch."), list(self.shape))


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    axes: Mapping[str, Axis]

    def places(self, axis: str) -> list[tuple[int, int]]:
        """Where an axis occurs, as the index of an input and of its dimension."""
        return [
            (index, dim)
            for index, spec in enumerate(self.inputs)
            for dim, size in enumerate(spec.shape)
            if size == axis
        ]

    def sizes_of(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        first = {axis: self.places(axis)[0] for axis in self.axes}
        return {axis: tensors[index].shape[dim] for axis, (index, dim) in first.items()}

    def allows(self, sizes: Sizes) -> bool:
        return all(within(self.axes[axis], size) for axis, size in sizes.items())


def nearest(axis: Axis, size: int, *, upwards: bool = False) -> int:
    """The size that the axis takes just below this one or above, or else its nearest end."""
    step = axis.multiple_of or 1
    steps = -(-size // step) if upwards else size // step
    steps = max(steps, 1 if axis.min is None else -(-axis.min // step))
    return step * (steps if axis.max is None else min(steps, axis.max // step))


def within(axis: Axis, size: int) -> bool:
    return nearest(axis, size) == size


@dataclass(frozen=True)
class BoundCall:
    """The arguments of a call to the model, by parameter and in the parameters' order."""

    parameters: inspect.Signature
    arguments: dict[str, Any]
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The option `input_names`."""

    @staticmethod
    def bind(
        parameters: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> BoundCall:
        try:
            return BoundCall(parameters, dict(parameters.bind(*args, **kwargs).arguments))
        except TypeError as error:
            raise Refusal(
                "bad_inputs",
                f"The inputs do not fit the model's parameters ({', '.join(parameters.parameters)}"
                f"): {error}. Pass a tuple for positional arguments, and a mapping for keywords.",
            ) from None

    def named_leaves(self) -> Iterator[tuple[str, Any]]:
        for steps, leaf in leaves(self.arguments):
            keywords = self.parameters.parameters[steps[0]].kind is inspect.Parameter.VAR_KEYWORD
            first, *inner = steps[1:] if keywords else steps
            name = dotted((*filter(None, [self.renamed.get(first, first)]), *inner)) or first
            yield self.renamed.get(name) or name if inner else name, leaf

    def tensors(self) -> dict[str, Tensor]:
        return {name: leaf for name, leaf in self.named_leaves() if isinstance(leaf, Tensor)}

    def constants(self) -> dict[str, Any]:
        """The flags and numbers among the arguments, which an artifact holds fixed."""
        return {name: leaf for name, leaf in self.named_leaves() if not isinstance(leaf, Tensor)}

    def with_tensors(self, tensors: Sequence[Any], positional: int) -> tuple[list[Any], Any]:
        """Args and kwargs with other tensors, the first `positional` arguments by position."""
        supply = iter(tensors)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, value in map_tensors(self.arguments, lambda _: next(supply)).items():
            kind = self.parameters.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                args.extend(value)
            elif kind is inspect.Parameter.VAR_KEYWORD:
                kwargs.update(value)
            elif len(args) < positional:
                args.append(value)
            else:
                kwargs[name] = value
        return args, kwargs


def parameters_of(model: nn.Module, method: str) -> inspect.Signature:
    """The method's signature, or that of the model to which it hands `*args, **kwargs`."""
    function = getattr(model, method, None)
    if not callable(function):
        raise Refusal("bad_options", f"{type(model).__name__} has no method {method!r} to export.")
    if isinstance(function, torch.ScriptMethod):
        return _script_parameters(function)
    parameters = signature_of(function)
    if [parameter.kind for parameter in parameters.parameters.values()] == _VARIADIC:
        is_peft = hasattr(type(model), "get_base_model")
        inner = [model.get_base_model()] if is_peft else list(model.children())  # type: ignore[operator]
        if len(inner) == 1 and hasattr(inner[0], method):
            return parameters_of(inner[0], method)
    return parameters


def _script_parameters(method: Any) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [argument.name for argument in method.schema.arguments[1:]]
    return inspect.Signature([inspect.Parameter(name, kind, default=None) for name in names])


def declare(call: BoundCall, dynamic_axes: Mapping[str, Mapping[int, Axis]] | str) -> Signature:
    """The signature of the artifacts, from the example and the `dynamic_axes` option."""
    tensors = call.tensors()
    if isinstance(dynamic_axes, str):
        dynamic_axes = {name: {0: Axis(dynamic_axes)} for name, t in tensors.items() if t.dim()}
    shapes: dict[str, list[int | str]] = {name: list(t.shape) for name, t in tensors.items()}
    axes: dict[str, Axis] = {}
    # Shorter keys go first, so that an input's own entry overrides its parameter's.
    for key in sorted(dynamic_axes, key=len):
        covered = _covered(key, tensors)
        for dim, axis in dynamic_axes[key].items():
            fitting = [name for name in covered if -len(shapes[name]) <= dim < len(shapes[name])]
            if covered and not fitting:
                raise _bad_axes(f"names axis {dim} of {key!r}, of shape {shapes[covered[0]]}")
            for name in fitting:
                shapes[name][dim] = axis.name
            axes[axis.name] = narrowed(axes.get(axis.name, axis), axis)
    specs = tuple(TensorSpec(name, t.dtype, tuple(shapes[name])) for name, t in tensors.items())
    used = {size for spec in specs for size in spec.shape}
    signature = Signature(specs, {name: axis for name, axis in axes.items() if name in used})
    if problem := misfit(signature, tuple(tensors.values())):
        raise _bad_axes(f"does not fit the example: {problem}")
    return signature


def _covered(key: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name == key or name.startswith(f"{key}.")]


def check_axes_keys(dynamic_axes: Iterable[str], call: BoundCall, outputs: Sequence[str]) -> None:
    """Outputs may be named, as torch.onnx.export asks for, though their axes are found anyway."""
    known = [*(name for name, _ in call.named_leaves()), *outputs]
    for key in () if isinstance(dynamic_axes, str) else dynamic_axes:
        if not _covered(key, known):
            raise _bad_axes(f"names {key!r}, but the inputs are: {', '.join(call.tensors())}")


def narrowed(axis: Axis, other: Axis) -> Axis:
    """It takes only the sizes that both take."""
    lows = [size for size in (axis.min, other.min) if size is not None]
    highs = [size for size in (axis.max, other.max) if size is not None]
    step = math.lcm(axis.multiple_of or 1, other.multiple_of or 1)
    return Axis(
        axis.name, max(lows, default=None), min(highs, default=None), step if step > 1 else None
    )


def sizes_taken(axis: Axis) -> str:
    """As in `in multiples of 32 up to 640`."""
    limits = {"in multiples of": axis.multiple_of, "from": axis.min, "up to": axis.max}
    return " ".join(f"{words} {size}" for words, size in limits.items() if size)


def misfit(signature: Signature, tensors: Sequence[Tensor]) -> str | None:
    """Why the artifacts would not take these tensors, if they would not."""
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        if (tensor.dtype, tensor.dim()) != (spec.dtype, len(spec.shape)):
            found = f"{tensor.dtype} of shape {list(tensor.shape)}"
            return f"{spec.name!r} is {found}, not {spec.dtype} of shape {list(spec.shape)}"
    sizes = signature.sizes_of(tensors)
    for spec, tensor in zip(signature.inputs, tensors, strict=True):
        if tensor.shape != spec.shape_at(sizes):
            return (
                f"{spec.name!r} has the shape {list(tensor.shape)}, but {list(spec.shape)} means "
                f"{list(spec.shape_at(sizes))} here, since axes of one name have one size"
            )
    for name, axis in signature.axes.items():
        if not within(axis, sizes[name]):
            taken = sizes_taken(axis) or "from 1"
            return f"axis {name!r} has the size {sizes[name]}, outside its bounds: {taken}"
    return None


def _bad_axes(problem: str) -> Refusal:
    return Refusal("bad_options", f"dynamic_axes {problem}.")


def check_example(call: BoundCall) -> None:
    for name, leaf in call.constants().items():
        if isinstance(leaf, np.ndarray) or type(leaf).__name__.endswith("Cache"):
            raise Refusal(
                "bad_inputs",
                f"The input {name!r} is a {type(leaf).__name__}, whose contents would be fixed in "
                "the artifact. Pass tensors in its place, or leave it out.",
            )
    names = [name for name, leaf in call.named_leaves() if isinstance(leaf, Tensor)]
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise Refusal("bad_options", f"Two inputs would be named {name!r}. See `input_names`.")
    known = {*call.parameters.parameters, *dict(replace(call, renamed={}).named_leaves())}
    for name in (name for name, new in call.renamed.items() if new and name not in known):
        listed = ", ".join(replace(call, renamed={}).tensors())
        raise Refusal("bad_options", f"`input_names` has {name!r}, and the inputs are: {listed}.")
    if not call.tensors():
        raise Refusal("bad_inputs", "The example holds no tensor. Pass the model's real inputs.")


def name_outputs(
    paths: Sequence[Steps], chosen: Sequence[str] | None, inputs: Sequence[str]
) -> tuple[str, ...]:
    """Outputs take their keys or field names, or else their position."""
    keyed = [dotted(tuple(itertools.dropwhile(_is_index, steps))) for steps in paths]
    counts = Counter(keyed)
    names = []
    for index, name in enumerate(keyed):
        position = "output" if len(paths) == 1 else f"output_{index}"
        name = position if not name else name if counts[name] == 1 else f"{position}.{name}"
        # Inputs and outputs share one namespace in ONNX.
        names.append(f"{name}_output" if name in inputs else name)
    if chosen is None:
        return tuple(names)
    if len(chosen) != len(names) or len({*chosen, *inputs}) != len(chosen) + len(inputs):
        raise Refusal(
            "bad_options",
            f"output_names is {list(chosen)}, but the model returns {len(names)}: "
            f"{', '.join(names)}. Give each one name, which no other input or output has.",
        )
    return tuple(chosen)


def _is_index(step: Any) -> bool:
    return isinstance(step, int)
