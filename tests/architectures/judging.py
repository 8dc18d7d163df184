"""Exports one model in both ways, and judges each file without the pipeline's own comparison."""

import copy
import signal
import time
from dataclasses import dataclass, field, replace

import msgspec
import onnxruntime
import torch
from torch.export import Dim

from offramp.snapshot import prompts
from offramp_export import job
from offramp_export.reference.ties import StableTies
from offramp_export.workspace import Report
from tests.architectures.catalogue import VALIDATION
from tests.architectures.inputs import Size
from tests.export.apart import Apart
from tests.export.generate.models import logits_served
from tests.export.harness import Outcome, eager

SHAPES = {
    "batch": [Size(1, 12), Size(4, 12)],
    "length": [Size(3, 7), Size(3, 37), Size(3, 150)],
    "picture": [Size(3, 12, zoom=1.5), Size(1, 12, zoom=2)],
}
_USUAL = {"batch": {"batch": 3}, "length": {"length": 12}, "picture": {"zoom": 1}}
_JUDGING_SECONDS = 100
_SHARE = 1e-3
_LAST_DIGITS = 5e-7


@dataclass
class Result:
    outcome: str
    """`right`, `narrow` (right, but not for another batch or length), `refused` or `wrong`."""
    detail: str = ""
    seconds: float = 0
    takes: list[str] = field(default_factory=list)
    rejects: list[str] = field(default_factory=list)


class _Here(Apart):
    runs_if_unproved = True

    def run(self, workspace):
        workspace.config.write_text("{}")
        job.run(workspace)
        return Outcome(workspace, msgspec.json.decode(workspace.report.read_bytes(), type=Report))


def offramp(built, folder):
    """As after `watch`, a validation and `submit(model)`."""
    if built.generates:
        return _generation(built, folder)
    began = time.process_time()
    calls = [built.inputs(size) for size in VALIDATION]
    outcome = _Here().export_watched(folder, built.model, lambda: [built.model(**c) for c in calls])
    seconds = time.process_time() - began
    if outcome.code:
        return Result("refused", f"{outcome.code}: {outcome.message}", seconds)
    _turn_off_cache(built.model)  # No file returns one.
    result = _judge(built, outcome.path(), seconds)
    result.detail = result.detail or " ".join(outcome.report.warnings)
    return result


def _generation(built, folder):
    """As after `submit(model, formats=["onnx-generate"])`."""
    began = time.process_time()
    outcome = _Here().export_once_run(folder, built.model, formats=["onnx-generate"])
    seconds = time.process_time() - began
    if outcome.code:
        return Result("refused", f"{outcome.code}: {outcome.message}", seconds)
    for batch, length in ((1, 1), (4, 7), (2, 37)):
        ids = prompts.tokens(built.model, batch, length + 3, seed=length)
        actual = logits_served(outcome.workspace.output, ids, length)
        expected = eager(built.model, input_ids=ids, use_cache=False)[0]
        if problem := _difference([actual], [expected]):
            return Result("wrong", f"After {length} tokens, {problem}", seconds)
    return Result("right", " ".join(outcome.report.warnings), seconds, ["batch", "length"])


def stock(built, folder):
    """With the help that its manual asks for: no cache, and every axis that varies declared."""
    _turn_off_cache(built.model)
    example, other = (built.inputs(size) for size in VALIDATION)
    axes = {
        name: {dim: Dim.AUTO for dim, n in enumerate(tensor.shape) if n != other[name].shape[dim]}
        for name, tensor in example.items()
    }
    path, began = folder / "stock.onnx", time.process_time()
    try:
        torch.onnx.export(built.model, (), path, kwargs=example, dynamic_shapes=axes, verbose=False)
        seconds = time.process_time() - began
        return _judge(built, path, seconds)
    except Exception as error:
        return Result("refused", " ".join(str(error).split())[:200], time.process_time() - began)


def _turn_off_cache(model):
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False


def _judge(built, path, seconds):
    if signal.getitimer(signal.ITIMER_PROF)[0]:  # The exporter's time is over.
        signal.setitimer(signal.ITIMER_PROF, _JUDGING_SECONDS)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)

    def shapes(size):
        return [tensor.shape for tensor in built.inputs(size).values()]

    result = Result("right", seconds=seconds)
    for axis, sizes in {"example": VALIDATION[:1], **SHAPES}.items():
        answers = []
        for size in sizes:
            torch.manual_seed(1)
            inputs = built.inputs(size)
            if axis != "example" and shapes(size) == shapes(replace(size, **_USUAL[axis])):
                continue
            try:
                expected = eager(built.model, **inputs)
            except Exception:
                continue
            try:
                feed = {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
                actual = session.run(None, feed)
            except Exception:
                answers.append(False)
                continue
            actual = list(map(torch.from_numpy, actual))
            problem = _difference(actual, expected)
            if problem and _difference(eager(built.model, **inputs), expected):
                return Result(
                    "refused", "It draws random numbers, so nothing can be judged.", seconds
                )
            if problem and not _has_no_one_answer(built.model, inputs, actual, expected):
                return Result("wrong", f"At {size}, {problem}", seconds)
            answers.append(True)
        if answers:
            takes = any(answers) if axis == "picture" else all(answers)  # A stride may not fit.
            (result.takes if takes else result.rejects).append(axis)
    if "example" in result.rejects:
        return Result("refused", "The file raises for the example.", seconds)
    result.takes.remove("example")
    result.outcome = "narrow" if {"batch", "length"} & {*result.rejects} else "right"
    return result


def _has_no_one_answer(model, inputs, actual, expected):
    """As when a detector ranks queries whose scores are equal, or nearly so."""
    with StableTies():
        if not _difference(actual, eager(model, **inputs)):
            return True
    for _ in range(4):
        moved = copy.deepcopy(model)
        for parameter in (each.data for each in moved.parameters() if each.is_floating_point()):
            parameter *= 1 + torch.randn_like(parameter) * _LAST_DIGITS
        if _difference(eager(moved, **inputs), expected):
            return True
    return False


def _difference(actual, expected):
    if len(actual) != len(expected):  # A file also returns the plain numbers of a result.
        actual = [each for each in actual if each.dim()]
        expected = [each for each in expected if each.dim()]
    if [each.shape for each in actual] != [each.shape for each in expected]:
        return "the outputs have other shapes"
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = ours.double(), theirs.double()
        plain = theirs[theirs.abs() < 1e30].abs()  # Without masked logits.
        scale = float(plain.max()) if plain.numel() else 1
        close = torch.isclose(ours, theirs, rtol=_SHARE, atol=_SHARE * scale, equal_nan=True)
        if not close.all():
            error = float((ours - theirs)[~close].abs().max())
            return f"output {index} is off by {error:.2g}, on a scale of {scale:.2g}"
    return ""
