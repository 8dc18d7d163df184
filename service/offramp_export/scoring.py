"""Scores the model and its files on the user's held-out set. No fault here costs a file."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from offramp.snapshot.format import held_out
from offramp.snapshot.format.samples import RecordedCall
from offramp.snapshot.nesting import map_tensors
from offramp_export import manifest
from offramp_export.evidence.calls import Call
from offramp_export.formats.base import Format
from offramp_export.graphless.base import Checkpoint
from offramp_export.manifest import MOST_SCORES, PYTORCH, Manifest, Metric
from offramp_export.model.flat import Outputs, copies
from offramp_export.model.signature import Tensors, nearest
from offramp_export.model.tensors import widened
from offramp_export.plan.part import Part
from offramp_export.refusal import Refusal, refusal_for

_MOST_LETTERS = 128


def scored(
    described: Manifest, part: Part, formats: Iterable[Format], checkpoints: Iterable[Checkpoint]
) -> Manifest:
    path, scores, warnings = part.request.held_out, {}, []
    assert path is not None
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        batches = _Batches(part, held_out.read(path))
    except Exception as error:
        warnings.append(f"Nothing was scored. {_told(error, 'On the evaluation, the model')}")
    else:
        answers: dict[str, Callable[[], Iterable[Tensors]]] = {PYTORCH: lambda: batches.outputs}
        answers |= {each.name: partial(batches.through_graph, each) for each in formats}
        answers |= {each.name: partial(batches.through_checkpoint, each) for each in checkpoints}
        for name, answer in answers.items():
            try:
                scores[name] = batches.score(list(answer()))
            except Exception as error:
                warnings.append(f"{name} was not scored. {_told(error, 'Running it')}")
    return replace(
        described, scores=scores, evaluation=digest, warnings=(*described.warnings, *warnings)
    )


def _told(error: Exception, subject: str) -> str:
    refusal = error if isinstance(error, Refusal) else refusal_for(error, "bad_inputs", subject)
    return f"{refusal.message}\n{refusal.lines}".strip()


class _Batches:
    def __init__(self, part: Part, batches: Sequence[held_out.Batch]) -> None:
        self._part, self._targets = part, [each.targets for each in batches]
        widen = widened if part.prepared.method.upcast else lambda tensor: tensor
        self._calls = [map_tensors(each.call, widen) for each in batches]
        self.outputs = [self._kept(part.prepared.method.outputs(each)) for each in self._calls]
        """PyTorch's, for each batch."""

    def _kept(self, outputs: Outputs) -> Tensors:
        return tuple(outputs[path] for path in self._part.first.outputs)

    def through_checkpoint(self, checkpoint: Checkpoint) -> Iterator[Tensors]:
        run = checkpoint.open()
        for call, outputs in zip(self._calls, self.outputs, strict=True):
            like = dict(zip(self._part.first.outputs, outputs, strict=True))
            if misfit := checkpoint.misfit(call, like):
                raise Refusal("bad_inputs", misfit)
            yield self._kept(run(call, like))

    def through_graph(self, format: Format) -> Iterator[Tensors]:
        run = partial(format.answer, format.load_published())
        for number, (call, like) in enumerate(zip(self._calls, self.outputs, strict=True)):
            name = f"batch {number}"
            if (inputs := self._part.interface.tensors_of(Call(name, RecordedCall(call)))) is None:
                wanted = ", ".join(spec.name for spec in format.signature.inputs)
                raise Refusal("bad_inputs", f"It takes {wanted}, and {name} lacks some of those.")
            if not (misfit := format.misfit(inputs)):
                yield run(inputs, like)
            elif (answer := _in_pieces(format, run, inputs, like)) is not None:
                yield answer
            else:
                raise Refusal("bad_inputs", f"In {name}, {misfit}. Declare that in dynamic_axes.")

    def score(self, answers: Sequence[Tensors]) -> dict[str, Metric]:
        """`score` gets tensors of its own, since it may write to them."""
        columns = zip(self._part.first.steps, zip(*answers, strict=True), strict=True)
        outputs = {name: _joined(column) for name, column in columns}
        function = self._part.request.inputs.score
        assert function is not None
        try:
            found = function(outputs, _joined(self._targets))
            if not isinstance(found, Mapping) or not 0 < len(found) <= MOST_SCORES:
                raise TypeError(f"it must return a dict of 1 to {MOST_SCORES} numbers by name")
            return manifest.metrics(dict(map(_number, found.items())))
        except Exception as error:
            raise refusal_for(error, "bad_options", "`score`") from error


def _number(item: tuple[Any, Any]) -> tuple[str, float]:
    name, value = item
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MOST_LETTERS):
        raise TypeError(f"{name!r:.40} is no name of 1 to {_MOST_LETTERS} printable characters")
    try:
        return name, float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{name!r} must be one number, and is {value!r:.60}") from None


def _in_pieces(
    format: Format, run: Callable[[Tensors, Tensors], Tensors], inputs: Tensors, like: Tensors
) -> Tensors | None:
    """For a file that takes another count of rows. The last piece goes round to the first rows."""
    counts = {len(each) if each.dim() else 0 for each in (*inputs, *like)}
    if len(counts) != 1 or not (count := counts.pop()):
        return None
    size = format.signature.inputs[0].shape[0]
    size = nearest(format.signature.axes[size], count) if isinstance(size, str) else size
    pieces = []
    for start in range(0, count, size):
        rows = torch.arange(start, start + size) % count
        if format.misfit(piece := tuple(each[rows] for each in inputs)):
            return None
        pieces.append(run(piece, tuple(each[rows] for each in like)))
    return tuple(torch.cat(column)[:count] for column in zip(*pieces, strict=True))


def _joined(batches: Sequence[Any]) -> Any:
    first = batches[0]
    if all(isinstance(each, Tensor) for each in batches):
        alike = len({(each.dim(), each.shape[1:]) for each in batches}) == 1
        return torch.cat(torch.atleast_1d(list(batches))) if alike else list(copies(batches))
    if all(isinstance(each, dict) and each.keys() == first.keys() for each in batches):
        return {key: _joined([each[key] for each in batches]) for key in first}
    if all(isinstance(each, list | tuple) for each in batches):
        if all(_are_columns(each) and len(each) == len(first) for each in batches):
            return [_joined(column) for column in zip(*batches, strict=True)]
        batches = [item for each in batches for item in each]
    return map_tensors(list(batches), Tensor.clone)


def _are_columns(items: Sequence[Any]) -> bool:
    """A tuple of tensors is several targets. A list has one entry for each sample."""
    return type(items) is tuple and all(isinstance(each, Tensor) for each in items)
