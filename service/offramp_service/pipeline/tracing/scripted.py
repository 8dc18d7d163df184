"""A TorchScript module with the artifacts' flat signature, around a traced or compiled model."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from offramp.snapshot.nesting import Field, Steps
from offramp_service.pipeline.model.flat import FlatModel
from offramp_service.pipeline.model.signature import Signature


class _Variable(str):
    """Stands for a tensor among the arguments, and prints as its name."""

    def __repr__(self) -> str:
        return str(self)


class _Shell(torch.jit.ScriptModule):
    def __init__(self, model: Any, names: Sequence[str], body: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.define("\n    ".join([f"def forward(self, {', '.join(names)}):", *body]) + "\n")


def around_trace(traced: Any, signature: Signature, *, guarded: bool) -> torch.jit.ScriptModule:
    names = _identifiers(signature)
    guards = _guards(signature, names) if guarded else []
    return _Shell(traced, names, [*guards, f"return self.model({', '.join(names)})"]).eval()


def compiled(
    flat: FlatModel, signature: Signature, output_paths: Sequence[Steps], *, guarded: bool
) -> torch.jit.ScriptModule:
    """Compile the model's source, which keeps both sides of every branch."""
    if flat.method != "forward":
        torch.jit.export(getattr(type(flat.model), flat.method))
    names = _identifiers(signature)
    args, kwargs = flat.call.with_tensors(list(map(_Variable, names)), flat.positional)
    arguments = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    outputs = ["result_" + "".join(map(_access, steps)) for steps in output_paths]
    body = [
        *(_guards(signature, names) if guarded else []),
        f"result_ = self.model.{flat.method}({', '.join(arguments)})",
        f"return {', '.join(outputs)}",
    ]
    return _Shell(torch.jit.script(flat.model), names, body).eval()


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
