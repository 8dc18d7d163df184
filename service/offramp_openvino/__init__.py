"""The format `openvino`, written as any other package would write one."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from offramp_service.plugins import Format, Route, Runner, Tensors

# Importing OpenVINO reports to its makers, unless that package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


class OpenVino(Format):
    file = "openvino/model.xml"
    needs = "onnx"
    checks_axes = False  # It has no way to raise from inside a graph.

    def routes(self) -> Mapping[str, Route]:
        return {"onnx": self._from_onnx}

    def files(self) -> list[Path]:
        return [self.path, self.path.with_suffix(".bin")]

    def _from_onnx(self, path: Path) -> None:
        openvino.save_model(openvino.Core().read_model(self.source), path, compress_to_fp16=False)

    def load(self, path: Path) -> Runner:
        # By default it computes in bfloat16 where the processor can.
        options = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        model = openvino.Core().compile_model(path, "CPU", options)

        def run(inputs: Tensors) -> Tensors:
            outputs = model([tensor.numpy() for tensor in inputs])
            return tuple(map(torch.from_numpy, outputs.to_tuple()))

        return run
