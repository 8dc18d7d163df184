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
from offramp_export.formats.generate.steps import Decoder
from offramp_export.model.on_worker import OnWorker
from offramp_export.model.state import State
from offramp_export.reference.artifact import MORE_PRECISION, Findings
from offramp_export.reference.compare import AverageTolerance, Difference
from offramp_export.reference.reference import Reference
from offramp_export.reference.rounding import rounding_slack
from offramp_export.reference.verdict import objection
from offramp_export.refusal import Refusal, summary
from offramp_export.runtimes.decoding import (
    GRID,
    IMAGES,
    LENGTH,
    PAST,
    PICTURES,
    TOTAL,
    Decoding,
    Graphs,
    grid_positions,
    positions,
)

_STEPS = 3
_LONG = 600
_OWN_ROWS, _OWN_TOKENS = 4, 32
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_LIMITS = ("max_target_positions", "max_position_embeddings")

Turns = list[tuple[str, int]]
"""Axes, each with a size at which the model's code decides something."""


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
    graphs: Graphs, reference: Reference, average: AverageTolerance | None, turns: Turns
) -> Findings:
    differences, sensitive = [], []
    for name, trial in _trials(graphs, reference.flat.model, turns, is_thorough=average is None):
        try:
            with State(reference.flat.model), OnWorker(upcast=reference.flat.upcast):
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


def on_its_own_text(graphs: Graphs, reference: Reference) -> tuple[Tensor, Tensor]:
    """PyTorch's logits and the folder's for some rows that it samples, which needs no tokenizer."""
    model, chance = graphs.model, torch.Generator().manual_seed(0)
    given = prompts.source(model, _OWN_ROWS, 12) if model.config.is_encoder_decoder else {}
    ids = prompts.tokens(model, _OWN_ROWS, 1)
    steps = min(_OWN_TOKENS, (longest(model) or 2**20) // 2)

    def sampled(logits: Tensor) -> Tensor:
        return logits.nan_to_num().softmax(-1).multinomial(1, generator=chance)

    with State(reference.flat.model), OnWorker(upcast=reference.flat.upcast):
        outer, mask = reference.flat.model, torch.ones_like(ids)
        result = _generate(graphs, outer, given, ids, mask, [1], [sampled] * steps)
    return *_undisturbed(reference, result.expected), result.actual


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
        return difference, objection(reference.accepts, ["logits"], (actual,), (expected,))
    return difference, "" if difference.passes else f"the output 'logits' {difference.detail}"


def _trials(
    graphs: Graphs, outer: Any, turns: Turns, *, is_thorough: bool
) -> Iterator[tuple[str, Callable[[], Result]]]:
    """`outer` is the model as it was submitted, with any learned prompt."""
    model, decoder = graphs.model, graphs.steps[-1]
    learned = getattr(getattr(decoder, "learned", None), "in_decoder", 0)
    most, of_text = (longest(model) or 2**20) - learned, partial(_of_text, graphs, outer)
    yield "a prompt of one token", partial(of_text, 1, [1], source=1)
    yield "a padded batch", partial(of_text, 3, [min(9, most - _STEPS)], source=12)
    yield "a prompt in two pieces", partial(of_text, 1, [4, min(7, most - 7)], source=37)
    at = {axis: [size for name, size in turns if name == axis] for axis in (TOTAL, LENGTH, IMAGES)}
    if prompts.image_token(model) is not None:
        for counts in ([1], [2, 0, 2], *([count] for count in at[IMAGES])):
            yield f"{sum(counts)} of its pictures", partial(_of_pictures, graphs, outer, counts)
    if not is_thorough:
        return
    yield "a padded batch in two pieces", partial(of_text, 2, [4, min(3, most - 7)], source=5)
    config = model.config.get_text_config(decoder=True)
    windows = [size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int)]
    totals = {min(size + 8, most) for size in (_LONG, *windows, *at[TOTAL]) if size > 0}
    # A recurrence may work in chunks, so that a long prompt takes other steps than a long past.
    chunked = [2 * decoder.chunk] if isinstance(decoder, Decoder) and decoder.chunk else []
    lengths = {min(size + 8, most) for size in (*at[LENGTH], *chunked, *(n // 2 for n in chunked))}
    for total in sorted(totals | lengths):
        if total in lengths or total <= _LONG // 10 or not isinstance(decoder, Decoder):
            yield f"{total} positions", partial(of_text, 1, [max(1, total - _STEPS)], source=70)
        else:
            yield f"a past of {total} positions", partial(_after_long_past, graphs, decoder, total)


def _of_text(graphs: Graphs, outer: Any, batch: int, pieces: Sequence[int], source: int) -> Result:
    has_encoder = graphs.model.config.is_encoder_decoder
    given = prompts.source(graphs.model, batch, source) if has_encoder else {}
    ids = prompts.tokens(graphs.model, batch, sum(pieces))
    mask = torch.ones_like(ids)
    for row in range(0 if has_encoder else batch):
        mask[row, : row * sum(pieces) // batch] = 0
    return _generate(graphs, outer, given, ids, mask, pieces)


def _of_pictures(graphs: Graphs, outer: Any, counts: Sequence[int]) -> Result:
    call = prompts.with_pictures(graphs.model, counts, first=1)
    pictures, ids = {name: call[name] for name in PICTURES if name in call}, call["input_ids"]
    return _generate(graphs, outer, pictures, ids, call["attention_mask"], [ids.shape[1]])


def _greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


def _generate(
    graphs: Graphs,
    outer: Any,
    given: dict[str, Tensor],
    ids: Tensor,
    mask: Tensor,
    pieces: Sequence[int],
    choices: Sequence[Callable[[Tensor], Tensor]] = (_greedy,) * _STEPS,
) -> Result:
    model, decoding = graphs.model, Decoding(graphs, len(ids), given)
    sees_pictures = prompts.image_token(model) is not None
    # A learned prompt's model takes no positions, and counts the padding among them.
    is_counted = getattr(getattr(outer, "active_peft_config", None), "is_prompt_learning", False)

    def places() -> Tensor:
        if GRID in given:
            return grid_positions(model, ids, mask, given[GRID])
        return positions(torch.ones_like(mask) if is_counted else mask)

    split = (each.split(list(pieces), -1) for each in (ids, mask, places()))
    logits = list(map(decoding.feed, *split))
    for choose in choices:
        chosen = prompts.without_marks(model, choose(logits[-1][:, -1]))
        ids, mask = torch.cat([ids, chosen], 1), torch.cat([mask, torch.ones_like(chosen)], 1)
        logits.append(decoding.feed(chosen, places=places()[..., -1:]))
    if model.config.is_encoder_decoder:
        call = given | {"decoder_input_ids": ids}
    else:
        call = given | {"input_ids": ids, "attention_mask": mask}
        call |= prompts.token_types(model, ids) if sees_pictures else {}
        call |= {} if is_counted or GRID in given else {"position_ids": places()}

    def expected() -> Tensor:
        found: Tensor = (outer if is_counted else model)(**call, use_cache=False).logits
        return found[:, -ids.shape[1] :][mask.bool()]

    return Result(torch.cat(logits, 1)[mask.bool()], expected)


def _after_long_past(graphs: Graphs, decoder: Decoder, total: int) -> Result:
    """A past that repeats a prompt's keys and values costs one step, however long it is.

    Here PyTorch runs with the model's own kind of cache, which drops what has left a window.
    """
    model, decoding = graphs.model, Decoding(graphs, 1, {})
    decoding.feed(prompts.tokens(model, 1, 13))
    ids = prompts.tokens(model, 1, 2 + _STEPS, seed=2)
    repeated = torch.arange(total - ids.shape[1]) % 13
    past = {spec.name: decoding.state[spec.name] for spec in decoder.layout.inputs(PAST)}
    for spec in (each for each in decoder.layout.inputs(PAST) if PAST in each.shape):
        past[spec.name] = past[spec.name].index_select(spec.shape.index(PAST), repeated)
    decoding.state = past | {"attention_mask": torch.ones_like(repeated)[None]}
    logits = list(map(decoding.feed, ids.split([2, *[1] * _STEPS], 1)))

    def expected() -> Tensor:
        length = len(repeated) + decoder.learned.in_decoder
        cache = decoder.layout.filled(decoder.learned.before(past), length, slides=True)
        places = torch.arange(length, length + ids.shape[1])[None]
        steps = zip(ids.split(1, 1), places.split(1, 1), strict=True)
        found = (decoder.with_cache(cache, input_ids=i, position_ids=p).logits for i, p in steps)
        return torch.cat(list(found), 1)[0]

    return Result(torch.cat(logits, 1)[0], expected)
