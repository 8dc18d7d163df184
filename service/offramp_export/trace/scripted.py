"""A TorchScript module with the artifacts' flat signature, around a traced or compiled model."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from offramp.snapshot.nesting import Field, Steps, leaves
from offramp_export.model.flat import FlatModel, copies
from offramp_export.model.signature import Signature
from offramp_export.model.state import State


class _Variable(str):
    """Stands for a tensor among the arguments, and prints as its name."""

    def __repr__(self) -> str:
        return str(self)


def _shell(model: Any, names: Sequence[str], body: Sequence[str]) -> torch.jit.ScriptModule:
    # torch compiles a class once for equal children, and would keep an earlier shell's `forward`.
    class Shell(torch.jit.ScriptModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.define("\n    ".join([f"def forward(self, {', '.join(names)}):", *body]) + "\n")

    return Shell().eval()


def around_trace(traced: Any, signature: Signature, *, guarded: bool) -> torch.jit.ScriptModule:
    names = _identifiers(signature)
    guards = _guards(signature, names) if guarded else []
    return _shell(traced, names, [*guards, f"return self.model({', '.join(names)})"])


def compiled(
    flat: FlatModel, signature: Signature, output_paths: Sequence[Steps], *, guarded: bool
) -> torch.jit.ScriptModule:
    """Compile the model's source, which keeps both sides of every branch."""
    if flat.method != "forward":
        torch.jit.export(getattr(type(flat.model), flat.method))
    names = _identifiers(signature)
    args, kwargs = flat.call.with_tensors(list(map(_Variable, names)), flat.positional)
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    module = torch.jit.script(flat.model)
    prefix = _prefix(getattr(module, flat.method), flat, output_paths)
    outputs = ["result_" + "".join(map(_access, (*prefix, *steps))) for steps in output_paths]
    body = [
        *(_guards(signature, names) if guarded else []),
        f"result_ = self.model.{flat.method}({', '.join(arguments)})",
        f"return {', '.join(outputs)}",
    ]
    return _shell(module, names, body)


def _prefix(method: Any, flat: FlatModel, paths: Sequence[Steps]) -> Steps:
    """Where the eager result lies within the compiled one.

    A compiled method has one return type. So torchvision's detectors, which return either losses or
    detections, return the pair of both when compiled.
    """
    if not isinstance(method.schema.returns[0].type, torch.TupleType):
        return ()
    args, kwargs = flat.call.with_tensors(copies(flat.call.tensors().values()), flat.positional)
    with State(flat.model), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        result = method(*args, **kwargs)
    found = {steps for steps, _ in leaves(result)}
    prefixes = [(), *((index,) for index in range(len(result)))]
    return next((p for p in prefixes if found >= {(*p, *steps) for steps in paths}), ())


def _access(step: Any) -> str:
    return f".{step}" if isinstance(step, Field) else f"[{step!r}]"


def _identifiers(signature: Signature) -> list[str]:
    names: list[str] = []
    for spec in signature.inputs:
        name = re.sub(r"\W|^(?=\d)", "_", spec.name, flags=re.ASCII)
        while name in (*names, "self", "result_", "ValueError") or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def _guards(signature: Signature, names: Sequence[str]) -> Iterator[str]:
    for condition, message in _violations(signature, names):
        yield f"if {condition}:"
        yield f"    raise ValueError({message.encode('ascii', 'replace').decode()!r})"


def _violations(signature: Signature, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    for name, spec in zip(names, signature.inputs, strict=True):
        fixed = [f"{name}.size({d}) != {n}" for d, n in enumerate(spec.shape) if isinstance(n, int)]
        shape = ", ".join(map(str, spec.shape))
        wrong = " or ".join([f"{name}.dim() != {len(spec.shape)}", *fixed])
        yield wrong, f"{spec.name} must have the shape [{shape}]"
    for axis in signature.axes.values():
        first, *others = (f"{names[i]}.size({dim})" for i, dim in signature.places(axis.name))
        for other in others:
            yield f"{other} != {first}", f"The axis {axis.name} must have one size in all inputs"
        if axis.min is not None:
            yield f"{first} < {axis.min}", f"The axis {axis.name} must be at least {axis.min}"
        if axis.max is not None:
            yield f"{first} > {axis.max}", f"The axis {axis.name} must be at most {axis.max}"
        if step := axis.multiple_of:
            yield f"{first} % {step} != 0", f"The axis {axis.name} must be a multiple of {step}"
