"""The key of a graph: a digest of what the exported method depends on, but for weights' values.

A snapshot's pickle cannot serve: it differs between processes, and holds step counters and metric
state. So one eager call is profiled for the code that runs, and what that code can reach is
digested. Reaching too much costs a conversion, and so does anything that cannot be digested.
"""

from __future__ import annotations

import builtins
import gc
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import msgspec
import torch
from msgspec import Struct
from torch import nn

import offramp.snapshot
import offramp_export
from offramp.snapshot.capture.bytecode import mentions
from offramp.snapshot.capture.reach import Reach
from offramp.snapshot.options import Axis, Options
from offramp.snapshot.origin import origin, version_of
from offramp_export.cache.digest import Digest, Undigestable
from offramp_export.cache.weight_reads import WeightReads
from offramp_export.model import quantized
from offramp_export.model.signature import BoundCall, Signature, declare
from offramp_export.model.state import Variable
from offramp_export.model.tensors import named_tensors
from offramp_export.progress import log
from offramp_export.reference.reference import Reference
from offramp_export.refusal import Refusal, summary


def _source_digest() -> str:
    packages = (Path(str(each.__file__)).parent for each in (offramp_export, offramp.snapshot))
    files = sorted(file for package in packages for file in package.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


CONVERTER = _source_digest()
"""Identifies the code that makes a graph, so that a fix to it reaches the runs that have one."""


class FoundAxes(Struct, frozen=True):
    """What `dynamic_axes="auto"` came to, which is kept with the graph."""

    code: str
    shapes: dict[str, tuple[int | str, ...]]
    axes: dict[str, dict[int, Axis]]
    warnings: tuple[str, ...]

    @staticmethod
    def of(code: str, signature: Signature, axes: Any, notes: Sequence[str]) -> FoundAxes:
        shapes = {spec.name: spec.shape for spec in signature.inputs}
        return FoundAxes(code, shapes, axes, tuple(notes))

    def fits(self, call: BoundCall) -> bool:
        ranks = {name: tensor.dim() for name, tensor in call.tensors().items()}
        if ranks != {name: len(shape) for name, shape in self.shapes.items()}:
            return False
        try:
            return {
                spec.name: spec.shape for spec in declare(call, self.axes).inputs
            } == self.shapes
        except Refusal:
            return False


@dataclass(frozen=True)
class GraphKey:
    digest: str
    """Equal for two jobs whose graphs can differ only in the values of the model's tensors."""
    used: frozenset[str]
    """The names of those tensors that the example computes with."""
    axes: FoundAxes | None

    def of(self, part: str) -> str:
        """The key under which a run keeps one of this job's graphs."""
        return hashlib.sha256(f"{self.digest}{part}".encode()).hexdigest()


class Coverage:
    """The code that one call runs, and what it looks up."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._ran: dict[CodeType, dict[str, Any]] = {}
        self._looked_up: set[tuple[str, str]] = set()
        """Files and names. Asking whose a file is would look up more, without end."""
        self._ignored: set[tuple[int, str]] = set()
        self.weight_reads = WeightReads(named_tensors(model))

    @contextmanager
    def recording(self) -> Iterator[None]:
        def note(frame: FrameType, event: str, argument: Any) -> None:
            self._ran.setdefault(frame.f_code, frame.f_globals)

        def noting(lookup: Callable[..., Any]) -> Callable[..., Any]:
            def noted(owner: Any, name: str, /, *default: Any) -> Any:
                self._looked_up.add((sys._getframe(1).f_code.co_filename, name))
                return lookup(owner, name, *default)

            return noted

        before, was_collecting = sys.gettrace(), gc.isenabled()
        lookups = {"getattr": noting(getattr), "hasattr": noting(hasattr)}
        with mock.patch.dict(vars(builtins), lookups), self.weight_reads:
            gc.disable()  # Its finalizers would count as the model's code.
            # Returning None from a trace function leaves a frame's lines untraced, so it is cheap.
            sys.settrace(note)
            try:
                yield
            finally:
                sys.settrace(before)
                if was_collecting:
                    gc.enable()

    @property
    def model_code(self) -> dict[CodeType, dict[str, Any]]:
        """Each function that ran, with its globals, but for those of torch and of the pipeline."""
        return {
            code: namespace
            for code, namespace in self._ran.items()
            if origin(code.co_filename) != "runtime" or namespace is vars(quantized)
            if code.co_name != "<module>"
        }

    @property
    def user_code(self) -> dict[CodeType, dict[str, Any]]:
        return {c: space for c, space in self.model_code.items() if origin(c.co_filename) == "user"}

    def ignore(self, variables: Iterable[Variable]) -> None:
        """Leave out variables that change with every call, to no effect."""
        self._ignored |= {(id(each.holder), each.key) for each in variables}

    def names(self, attribute: str) -> bool:
        """Whether the code that ran may read an attribute of this name."""
        return self._reach().needs(attribute)

    def code_digest(self, part: str) -> str:
        """Of the converter, the model's classes and the user's code, without settings."""
        classes = sorted({type(module).__qualname__ for module in self._model.modules()})
        code = sorted(code.co_code.hex() for code in self.user_code)
        return hashlib.sha256(repr((CONVERTER, part, classes, code)).encode()).hexdigest()

    def digest(self, context: Any) -> str:
        """`context` is what else the graph depends on."""
        if where := self.weight_reads.first:
            raise Undigestable(f"Python reads a value that comes from {where}")
        reach, weights = self._reach(), named_tensors(self._model).values()
        libraries = {
            str(namespace.get("__name__")).partition(".")[0]
            for code, namespace in self._ran.items()
            if origin(code.co_filename) == "library"
        }
        versions = [(name, version_of(name)) for name in sorted(libraries)]
        while True:  # A function that did not run can name more.
            reach.begin()
            digest = Digest(reach, self._ignored, weights)
            digest.add((context, versions, torch.get_default_dtype(), self._model))
            for code, namespace in self.user_code.items():
                digest.add_code(code, namespace)
            digest.add_imports()
            if reach.is_settled():
                return digest.hexdigest()

    def _reach(self) -> Reach:
        reach = Reach("forward")
        for code in self._ran:
            if origin(code.co_filename) == "library" or "/torch/nn/" in code.co_filename:
                reach.read_library_code(code)
        for code in self.user_code:
            reach.read_code(mentions(code))
        for name in (name for file, name in self._looked_up if origin(file) != "runtime"):
            reach.read_value(name)
        return reach


def graph_key(
    coverage: Coverage,
    reference: Reference,
    options: Options,
    context: Any,
    axes: FoundAxes | None,
) -> GraphKey | None:
    """None turns reuse off, and the log says why."""
    # What only validation goes by is left out: it applies to the probes of each job.
    shaping = msgspec.structs.replace(options, atol=None, rtol=None, require_proof=False)
    interface = reference.signature, reference.example.sizes, reference.output_paths, shaping
    try:
        digest = coverage.digest(
            (CONVERTER, context, repr(interface), reference.flat.call.constants())
        )
    except Exception as error:  # It walks the user's objects, which can do anything when read.
        reason = str(error) if isinstance(error, Undigestable) else f"that raised {summary(error)}"
        log(f"Graphs are not reused for this model, since {reason}.")
        return None
    return GraphKey(digest, frozenset(coverage.weight_reads.used), axes)
