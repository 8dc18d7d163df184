"""onnxruntime, with the graph optimizations that a user gets by default."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnxruntime
import torch
from torch import Tensor

from offramp_export.model.signature import Tensors
from offramp_export.reference.artifact import Runner
from offramp_export.workspace import meant

_CPU = ["CPUExecutionProvider"]
_MOST_FOLDED = "optimization.constant_folding_max_output_size_in_bytes"
_FATAL_ONLY = 4  # Errors arrive as exceptions, and some probes are meant to cause them.


def _options(*, lean: bool = False) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Neither changes a result. The arena would touch fresh memory where malloc has some to spare,
    # and idle threads would spin on the cores that PyTorch needs next.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if lean:
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry(_MOST_FOLDED, str(2**20))
    return options


def _session(path: Path, options: Any, model: onnx.ModelProto | None = None) -> Any:
    """`model` is a changed copy of the file."""
    if model is None and all(meant(each) == each for each in path.parent.iterdir()):
        return onnxruntime.InferenceSession(path, options, providers=_CPU)
    # onnxruntime reads external data only from below one folder, which is then the root.
    model = model or onnx.load(path, load_external_data=False)
    for entry in (each for tensor in _initializers(model.graph) for each in tensor.external_data):
        if entry.key == "location":
            entry.value = str(meant(path.parent / entry.value).resolve().relative_to("/"))
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "/")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=_CPU)


def _initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (each for node in graph.node for each in node.attribute):
        yield from _initializers(attribute.g)


def _run(session: Any, inputs: Tensors) -> list[Any]:
    names = [value.name for value in session.get_inputs()]
    feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    return session.run(None, feed)  # type: ignore[no-any-return]


class _Session:
    def __init__(self, path: Path, lean: bool) -> None:
        self._path, self._lean = path, lean
        self._session = _session(path, _options(lean=lean))

    def __call__(self, inputs: Tensors) -> Tensors:
        return tuple(map(torch.from_numpy, _run(self._session, inputs)))

    def intermediates(self, inputs: Tensors) -> Iterable[Tensor]:
        values = _run(self._exposing(_varying), inputs)
        return [torch.from_numpy(value) for value in values if isinstance(value, numpy.ndarray)]

    def picks(self, inputs: Tensors) -> list[Tensor]:
        own = len(self._session.get_outputs())
        return list(map(torch.from_numpy, _run(self._with_picks, inputs)[own:]))

    @cached_property
    def _with_picks(self) -> Any:
        return self._exposing(lambda graph: [n.output[1] for n in graph.node if _ranks(n)])

    def _exposing(self, names: Callable[[onnx.GraphProto], Iterable[str]]) -> Any:
        """A session with these values as further outputs."""
        model = onnx.load(self._path, load_external_data=False)
        for name in list(names(model.graph)):
            model.graph.node.add(op_type="Identity", input=[name], output=[f"exposed/{name}"])
            model.graph.output.add(name=f"exposed/{name}")
        return _session(self._path, _options(lean=self._lean), model)


def _ranks(node: onnx.NodeProto) -> bool:
    return node.op_type == "TopK" and bool(node.output[1])


def _varying(graph: onnx.GraphProto) -> Iterator[str]:
    """Every value that depends on the inputs."""
    varying = {value.name for value in graph.input}
    for node in graph.node:
        if node.op_type in ("If", "Loop") or varying.intersection(node.input):
            varying.update(names := list(filter(None, node.output)))
            yield from names


def open_session(path: Path, *, lean: bool = False) -> Runner:
    """A `lean` one leaves the weights in their file. It does not widen or pack them beforehand."""
    return _Session(path, lean)


def fold_constants(source: Path, target: Path) -> None:
    """Save the model after the optimizations that hold on any hardware."""
    options = _options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{target.name}.data"
    )
    _session(source, options)
