"""onnxruntime, with the graph optimizations that a user gets by default."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime
import torch

from offramp_service.pipeline.model.signature import Tensors
from offramp_service.pipeline.validation.artifact import Runner

_FATAL_ONLY = 4  # Errors arrive as exceptions, and some probes are meant to cause them.


def _options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = torch.get_num_threads()
    # Neither changes a result. The arena would touch fresh memory where malloc has some to spare,
    # and idle threads would spin on the cores that PyTorch needs next.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _session(path: Path, options: Any) -> Any:
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_session(path: Path) -> Runner:
    session = _session(path, _options())
    names = [value.name for value in session.get_inputs()]

    def run(inputs: Tensors) -> Tensors:
        feed = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feed)))

    return run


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
