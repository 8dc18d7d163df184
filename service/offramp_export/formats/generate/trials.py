"""Validates a folder by generating with it, and comparing every step's logits with PyTorch's.

PyTorch is given the tokens that the folder chose, so a near tie cannot part the two. It runs them
at once and without a cache, and so shares no fault of the cache or the positions with the graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offramp.snapshot import prompts
from offramp_export.formats.generate.steps import filled, past_of
from offramp_export.model.on_worker import OnWorker
from offramp_export.model.state import State
from offramp_export.reference.artifact import MORE_PRECISION, Findings
from offramp_export.reference.compare import AverageTolerance, Difference
from offramp_export.reference.reference import Reference
from offramp_export.reference.rounding import rounding_slack
from offramp_export.reference.verdict import objection
from offramp_export.refusal import Refusal, summary
from offramp_export.runtimes.decoding import Decoding, Graphs, positions

_STEPS = 3
_LONG = 600
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_LIMITS = ("max_target_positions", "max_position_embeddings")


@dataclass(frozen=True)
class Result:
    actual: Tensor
    """The graphs' logits, a row for each position that is no padding."""
    expected: Callable[[], Tensor]


def longest(model: Any) -> int | None:
    """The most positions that the model's decoder is said to take."""
    config = model.config.get_text_config(decoder=True)
    return next(filter(None, (getattr(config, name, None) for name in _LIMITS)), None)


def validate(
    graphs: Graphs, reference: Reference, average: AverageTolerance | None, totals: Sequence[int]
) -> Findings:
    """`totals` are further lengths to reach, at which the model's code decides something."""
    differences, sensitive = [], []
    for name, trial in _trials(graphs, totals, with_made_up_past=average is None):
        try:
            result = trial()
        except Exception as error:
            raise Refusal("mismatch", f"With {name}, it raises {summary(error)}.") from error
        expect = partial(_undisturbed, reference, result.expected)
        (expected,) = expect()
        difference, problem = _compare(reference, average, expected, result.actual)
        if problem and not average and not (reference.tolerance.atol or reference.tolerance.rtol):
            (slack,) = rounding_slack(expect, (expected,))
            if (again := reference.tolerance.compare(expected, result.actual, slack)).passes:
                difference, problem = again, ""
                sensitive.append(name)
        if problem:
            code, advice = ("precision_lost", MORE_PRECISION) if average else ("mismatch", "")
            raise Refusal(code, f"With {name}, {problem}. {advice}".strip())
        differences.append(difference)
    return Findings(
        max(each.max_abs_error for each in differences),
        max(each.tolerance_used for each in differences),
        len(differences),
        sensitive,
        [],
    )


def _undisturbed(reference: Reference, expected: Callable[[], Tensor]) -> tuple[Tensor]:
    with (
        State(reference.flat.model),
        OnWorker(upcast=reference.flat.upcast),
    ):
        return (expected(),)


def _compare(
    reference: Reference, average: AverageTolerance | None, expected: Tensor, actual: Tensor
) -> tuple[Difference, str]:
    if average:
        # A softmax ignores what all logits share, and that would make any error look small.
        theirs, ours = (each - each.mean(-1, keepdim=True) for each in (expected, actual))
        difference = average.compare(theirs, ours)
    else:
        difference = reference.tolerance.compare(expected, actual)
    if average and reference.accepts:
        return difference, objection(reference, ["logits"], (actual,), (expected,))
    return difference, "" if difference.passes else f"the output 'logits' {difference.detail}"


def _trials(
    graphs: Graphs, totals: Sequence[int], *, with_made_up_past: bool
) -> Iterator[tuple[str, Callable[[], Result]]]:
    model = graphs.steps[-1].model
    most = longest(model) or 2**20
    yield "a prompt of one token", partial(_generate, graphs, 1, [1], source=1)
    yield "a padded batch", partial(_generate, graphs, 3, [min(9, most - _STEPS)], source=12)
    yield "a prompt in two pieces", partial(_generate, graphs, 1, [4, min(7, most - 7)], source=37)
    if not with_made_up_past:
        return
    config = model.config.get_text_config(decoder=True)
    windows = [size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int)]
    for total in sorted({min(size + 8, most) for size in (_LONG, *windows, *totals)}):
        if total <= _LONG // 10 or model.config.is_encoder_decoder:
            length = max(1, total - _STEPS)
            yield f"{total} positions", partial(_generate, graphs, 1, [length], source=70)
        else:
            yield f"a past of {total} positions", partial(_after_long_past, graphs, total)


def _generate(graphs: Graphs, batch: int, pieces: Sequence[int], source: int) -> Result:
    model = graphs.steps[-1].model
    has_encoder = model.config.is_encoder_decoder
    given = prompts.source(model, batch, source) if has_encoder else {}
    ids = prompts.tokens(model, batch, sum(pieces))
    mask = torch.ones_like(ids)
    for row in range(0 if has_encoder else batch):
        mask[row, : row * sum(pieces) // batch] = 0
    decoding = Decoding(graphs, batch, given)
    logits = list(map(decoding.feed, ids.split(list(pieces), 1), mask.split(list(pieces), 1)))
    for _ in range(_STEPS):
        ids = torch.cat([ids, chosen := logits[-1][:, -1:].argmax(-1)], 1)
        logits.append(decoding.feed(chosen))
    mask = decoding.state["attention_mask"]
    if has_encoder:
        given |= {"decoder_input_ids": ids}
    else:
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions(mask)}
    real = mask.bool()
    return Result(torch.cat(logits, 1)[real], lambda: model(**given, use_cache=False).logits[real])


def _after_long_past(graphs: Graphs, total: int) -> Result:
    """A past that repeats a prompt's keys and values costs one step, however long it is.

    Here PyTorch runs with the model's own kind of cache, which drops what has left a window.
    """
    model, decoding = graphs.steps[-1].model, Decoding(graphs, 1, {})
    decoding.feed(prompts.tokens(model, 1, 13))
    ids = prompts.tokens(model, 1, 2 + _STEPS, seed=2)
    repeated = torch.arange(total - ids.shape[1]) % 13
    past = {name: t[:, :, repeated] for name, t in decoding.state.items() if t.dim() == 4}
    decoding.state = past | {"attention_mask": torch.ones_like(repeated)[None]}
    logits = list(map(decoding.feed, ids.split([2, *[1] * _STEPS], 1)))

    def expected() -> Tensor:
        cache = filled(past_of(past, ""), model.config)
        found: Tensor = model(input_ids=ids, past_key_values=cache, use_cache=True).logits[0]
        return found

    return Result(torch.cat(logits, 1)[0], expected)
