"""The option `evaluation`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from offramp.errors import UsageError
from offramp.snapshot.format import held_out
from offramp.snapshot.format.description import Captured
from offramp.snapshot.take import Request
from offramp.submit import arguments


class Evaluation:
    """A held-out set on which each job scores the model and every file that it publishes.

    Make one for a run. Its batches are read at the first submit, and may take 512 MiB.

    Args:
        batches: Any iterable of `(inputs, targets)`, such as a `DataLoader` that does not shuffle.
            The inputs are written like `args` of `submit`, and a list is taken for a tuple.
        score: Gets the whole set's outputs by name and its targets, and returns numbers by name.
            The batches' tensors are joined along axis 0, or come as a list if their other sizes
            differ. It runs in the job, on the worker.

    Raises:
        UsageError: One of the two is of the wrong kind.
    """

    def __init__(self, batches: Iterable[Any], score: Callable[..., Mapping[str, Any]]) -> None:
        if not callable(score):
            raise UsageError(f"`score` must be a function, not a {type(score).__name__}.")
        if isinstance(batches, torch.Tensor | Mapping | str):
            raise UsageError("`batches` must give pairs of (inputs, targets), as a list does.")
        self._batches, self._score = batches, score
        self._problem: Exception | None = None

    def _read(self) -> Iterator[held_out.Batch]:
        for number, batch in enumerate(self._batches):
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise UsageError(
                    f"Batch {number} of the evaluation must be a pair, (inputs, targets). Several "
                    "inputs go into a tuple or a dict."
                )
            inputs = tuple(batch[0]) if type(batch[0]) is list else batch[0]
            yield held_out.Batch(arguments.parse_call(inputs, None), batch[1])

    @cached_property
    def _file(self) -> bytes:
        if self._problem:  # What is left of an iterator would pass for the whole set.
            raise self._problem
        try:
            with torch.random.fork_rng(devices=[]):  # A DataLoader draws a seed.
                torch.default_generator.manual_seed(0)
                file = held_out.encode(self._read())
        except BaseException as error:
            self._problem = UsageError(f"The evaluation could not be read earlier: {error!r}")
            raise
        self._batches = ()
        return file


def checked(given: Any) -> Evaluation | None:
    if given is None or isinstance(given, Evaluation):
        return given
    raise UsageError(f"`evaluation` must be an offramp.Evaluation, not a {type(given).__name__}.")


def added(request: Request, given: Any) -> Request:
    if (given := checked(given)) is None:
        return request
    if request.architecture is None:
        raise UsageError("`evaluation` scores the model's files, and formats=() has none.")
    if not isinstance(request.architecture, Captured):
        raise UsageError("An evaluation's `score` is code, and with `architecture=` none is sent.")
    if request.options.parts:
        raise UsageError("An evaluation is of a whole model. Leave `parts` out, or pass parts={}.")
    return replace(
        request, inputs=replace(request.inputs, score=given._score), held_out=given._file
    )
