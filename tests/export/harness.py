"""Running the pipeline in this process, and opening its artifacts as a user would."""

import copy
import dataclasses
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

import onnxruntime
import torch

from offramp.snapshot.format.inputs import Inputs
from offramp.snapshot.options import Axis, Options
from offramp.snapshot.weights.inventory import Inventory
from offramp.submit.watching import Samples, Watch
from offramp_export.job import reported
from offramp_export.request import Request, Trainer
from offramp_export.workspace import JobConfig, Report, Workspace

FILES = {
    "onnx": "model.onnx",
    "torchscript": "model.pt",
    "pt2": "model.pt2",
    "onnx-fp16": "model.fp16.onnx",
    "onnx-int8": "model.int8.onnx",
    "onnx-int4": "model.int4.onnx",
}


@dataclass
class Outcome:
    workspace: Workspace
    report: Report

    @property
    def code(self):
        return self.report.failure and self.report.failure.code

    @property
    def message(self):
        return self.report.failure.message

    @property
    def details(self):
        return json.loads(self.report.manifest.encode())

    def entry(self, format="onnx"):
        assert self.report.failure is None, self.report.failure
        return self.details["formats"][format]

    def names(self, side):
        return [port["name"] for port in self.details[side]]

    def path(self, format="onnx"):
        assert FILES[format] in self.report.artifacts, self.report.failure or self.report.warnings
        return self.workspace.output / FILES[format]

    def open(self, format="onnx"):
        """A function from flat tensors to a list of tensors."""
        path = self.path(format)
        if path.suffix != ".onnx":
            module = (
                torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
            )
            return lambda *inputs: tensors_of(module(*(tensor.clone() for tensor in inputs)))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)

        def run(*inputs):
            feed = dict(zip(self.names("inputs"), (t.numpy() for t in inputs), strict=True))
            return list(map(torch.from_numpy, session.run(self.names("outputs"), feed)))

        return run


def new_workspace(folder, after=None):
    workspace = Workspace(folder / f"job-{len(list(folder.glob('job-*')))}")
    workspace.create()
    if after:
        shutil.copytree(after.workspace.new_graph, workspace.graphs, dirs_exist_ok=True)
    return workspace


def options_for(dynamic_axes=None, formats=("onnx",), **others):
    if isinstance(dynamic_axes, dict):
        dynamic_axes = {
            name: {dim: Axis(axis) if isinstance(axis, str) else axis for dim, axis in axes.items()}
            for name, axes in dynamic_axes.items()
        }
    return Options(formats=formats, dynamic_axes=dynamic_axes or {}, **others)


def export(
    folder,
    model,
    *args,
    kwargs=None,
    after=None,
    check_inputs=(),
    expected=None,
    recorded=(),
    turn=0,
    accept_reduced=None,
    files=None,
    evaluation=None,
    **options,
):
    """`after` is an earlier outcome of the same run, and `files` a folder."""
    workspace = new_workspace(folder, after)
    inputs = Inputs(args, kwargs or {}, check_inputs, expected, accept_reduced=accept_reduced)
    config = JobConfig(labels={"offramp.job": workspace.root.name}, turn=turn)
    folders = workspace.scratch, workspace.graphs, workspace.new_graph
    beside = {path.name: path for path in files.iterdir()} if files else {}
    request = Request(
        model, inputs, options_for(**options), *folders, Trainer(recorded=recorded), config, beside
    )
    if evaluation:
        (path := workspace.snapshot / "held-out").write_bytes(evaluation._file)
        inputs = dataclasses.replace(inputs, score=evaluation._score)
        request = dataclasses.replace(request, inputs=inputs, held_out=path)
    return Outcome(workspace, reported(workspace, lambda: request))


def recorded_calls(model, calls):
    """What `Exporter.watch` keeps of these calls."""
    samples = Samples("forward")
    with Watch(model.eval(), samples), torch.no_grad():
        for args, kwargs in calls:
            model(*args, **kwargs)
    return samples.for_snapshot(Inventory.of(model), None)[0]


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return (
        [t for item in value for t in tensors_of(item)] if isinstance(value, list | tuple) else []
    )


def eager(model, *args, **kwargs):
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            return tensors_of(model.eval()(*copy.deepcopy(args), **copy.deepcopy(kwargs)))
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


def assert_matches(run, model, *args, tolerance=1e-4, **kwargs):
    expected = eager(model, *args, **kwargs)
    for ours, theirs in zip(run(*tensors_of((args, kwargs))), expected, strict=True):
        finite = theirs[theirs.double().abs() < 1e4].double()
        scale = max(1, float(finite.abs().max())) if finite.numel() else 1
        torch.testing.assert_close(ours, theirs, atol=tolerance * scale, rtol=tolerance)
