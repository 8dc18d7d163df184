"""Opens each checkpoint afresh, and holds it against the model, the trainer and the tokenizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace
from torch import Tensor

from offramp.snapshot import hub, prompts, tokens
from offramp.snapshot.format.inputs import Call
from offramp.snapshot.tokens import Tokens
from offramp_export.evidence.outputs import OUTLIERS, Expected
from offramp_export.graphless.base import Checkpoint, read_tokens, runner
from offramp_export.graphless.writing import Written, explained
from offramp_export.manifest import CallEntry, FormatEntry, Proof
from offramp_export.model.flat import Outputs
from offramp_export.plan.part import Part
from offramp_export.progress import log
from offramp_export.reference.artifact import MORE_PRECISION
from offramp_export.reference.compare import PRECISION, AverageTolerance, Difference
from offramp_export.reference.language import Closeness
from offramp_export.reference.verdict import objection
from offramp_export.refusal import Refusal, some

_MOST_LOST = 0.2
"""Of an adapter's effect on the outputs, the share that rounding the merged weights may undo."""
_IDS_SHOWN = 8


@dataclass(frozen=True)
class Proved:
    name: str
    entry: FormatEntry
    calls: Sequence[CallEntry]
    warnings: Sequence[str]


@dataclass(frozen=True)
class _Trial:
    name: str
    call: Call
    outputs: Outputs
    """The worker's model gave them."""
    trainers: Sequence[Expected] = ()
    is_listed: bool = False


def prove(
    written: Sequence[Written], part: Part, expected: Mapping[str, Sequence[Expected]]
) -> list[Proved]:
    """Those that were asked for. The others are proved too, and then deleted."""
    if not written:
        return []
    trials = [
        _Trial(c.name, c.call.arguments, c.outputs, of, bool(of) or not c.is_written)
        for c in part.calls
        for of in [expected.get(c.name, ())]
        if c.outputs
    ]
    first, proved = written[0].checkpoint, []
    with explained(first, "Reading the tokenizer of"):
        trainers = _trainers_tokens(first)
    trials += _with_real_text(part, trainers) if trainers else []
    for each in written:
        checkpoint = each.checkpoint
        with _without_patches(part), explained(checkpoint, "Running"):
            if trainers:
                _compare_tokens(checkpoint, trainers, checkpoint.tokens(trainers))
            _check_code(checkpoint, part, trials)
            entry, calls = _replay(checkpoint, part, trials)
        log(f"{checkpoint.name}: {checkpoint.route} matched on {entry.probes} calls.")
        proved.append(Proved(checkpoint.name, entry, calls, each.warnings))
    asked = part.request.options.formats or ()
    for each in written:
        if each.checkpoint.name not in asked:
            each.checkpoint.discard()
    return [each for each in proved if each.name in asked]


@contextmanager
def _without_patches(part: Part) -> Iterator[None]:
    """Whoever loads the files has the libraries as they were published."""
    with ExitStack() as stack:
        for owner, name, original in part.request.trainer.unpatched:
            stack.enter_context(mock.patch.object(owner, name, original))
        yield


def _trainers_tokens(first: Checkpoint) -> Tokens | None:
    """A tokenizer that was given as files is taken to be the one that Transformers reads there."""
    request = first.trained.request
    if not hub.has_tokenizer(request.users_files):
        return None
    return request.options.tokens or read_tokens(first.path)


def _with_real_text(part: Part, trainers: Tokens) -> list[_Trial]:
    """A made-up call has random tokens, which say little of how a reduced model will write."""
    method = part.prepared.method
    model = prompts.pretrained(method.model)
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    if not (is_causal and method.name == "forward" and model.main_input_name == "input_ids"):
        return []
    config, trials = model.config.get_text_config(), []
    most = min(getattr(config, "max_position_embeddings", None) or 512, 512) // 2
    texts = {"a text": trainers.texts[tokens.PROSE], "a conversation": trainers.conversation}
    for name, ids in texts.items():
        if ids and max(ids) >= config.vocab_size:
            raise Refusal(
                "tokens_differ",
                f"For {name}, the tokenizer gives the token {max(ids)}, and the model has "
                f"{config.vocab_size}. Pass its own tokenizer, or resize its embeddings.",
            )
        if ids:
            call: Call = (), {"input_ids": torch.tensor([ids[:most]])}
            trials.append(_Trial(name, call, method.outputs(call)))
    return trials


def _compare_tokens(checkpoint: Checkpoint, theirs: Tokens, ours: Tokens) -> None:
    pairs: dict[str, tuple[Any, Any]] = {
        "The first token": ([theirs.first], [ours.first]),
        "The stop token": ([theirs.stop], [ours.stop]),
        **{f"The text {text!r:.40}": (ids, ours.texts[text]) for text, ids in theirs.texts.items()},
        "A conversation in the chat template": (theirs.conversation, ours.conversation),
    }
    for subject, (wanted, found) in pairs.items():
        if wanted is not None and wanted != (found := found or []):
            same = (a == b for a, b in zip([*wanted, -1], [*found, -2], strict=False))
            start = max(list(same).index(False) - 2, 0)
            shown = slice(start, start + _IDS_SHOWN)
            raise Refusal(
                "tokens_differ",
                f"{subject} differs in {checkpoint.file}. From position {start} on, the trainer's "
                f"tokenizer gives {wanted[shown]}, and {checkpoint.route} gives {found[shown]}.",
            )


def _check_code(checkpoint: Checkpoint, part: Part, trials: Sequence[_Trial]) -> None:
    """What rounding is allowed would hide a hook or a patch with a small effect."""
    if run := checkpoint.open_unrounded():
        for each in trials:
            _difference(checkpoint, part, each.name, each.outputs, run(each.call, each.outputs), 0)


def _replay(
    checkpoint: Checkpoint, part: Part, trials: Sequence[_Trial]
) -> tuple[FormatEntry, list[CallEntry]]:
    run, calls, differences, logits = checkpoint.open(), [], list[Difference](), []
    for trial in trials:
        if misfit := checkpoint.misfit(trial.call, trial.outputs):
            calls += [CallEntry(trial.name, checkpoint.name, "left out", note=misfit)]
            continue
        outputs, wanted = run(trial.call, trial.outputs), trial.outputs
        if checkpoint.merges and checkpoint.rounding and not differences:
            _check_merge(checkpoint, trial, outputs)
        found = outputs
        if (meant := checkpoint.meant(trial.call)) is not None:
            logits.append((wanted["logits"][meant], outputs["logits"][meant]))
            wanted, found = ({"logits": _centred(each)} for each in logits[-1])
        differences.append(
            _difference(checkpoint, part, trial.name, wanted, found, checkpoint.rounding)
        )
        calls += [_against_trainer(checkpoint, part, trial, outputs)] * trial.is_listed
    if not differences:
        raise Refusal("bad_inputs", f"{checkpoint.file} takes no call. {calls[0].note}")

    files = [path.relative_to(checkpoint.path.parent).as_posix() for path in checkpoint.files()]
    entry = FormatEntry(
        file=checkpoint.file,
        files=files,
        size=checkpoint.size(),
        proof="trainer" if any(each.against == "trainer" for each in calls) else "rebuild",
        route=checkpoint.route,
        max_abs_error=max(each.max_abs_error for each in differences),
        tolerance_used=max(each.tolerance_used for each in differences),
        probes=len(differences),
    )
    return _as_language_model(checkpoint, part, entry, logits) if logits else entry, calls


def _centred(logits: Tensor) -> Tensor:
    """A softmax ignores what all logits share, and that would make any error look small."""
    return logits - logits.mean(-1, keepdim=True)


def _difference(
    checkpoint: Checkpoint, part: Part, call: str, wanted: Outputs, found: Outputs, rounding: float
) -> Difference:
    tolerance = AverageTolerance(rounding) if rounding else None
    each = {
        name: (tolerance or part.first.tolerance).compare(tensor, found.get(name, torch.empty(0)))
        for name, tensor in wanted.items()
    }
    name = max(each, key=lambda name: each[name].tolerance_used)
    if not (each[name].passes or checkpoint.limit):
        cause = "The files hold no code, so a patch, a hook or a subclass is not in them."
        if rounding and (rounded := list(checkpoint.trained.cast_buffers)):
            cause = f"model.to() has rounded {some(rounded)}, which they cannot hold. Ask for ONNX."
        raise Refusal(
            "mismatch",
            f"In {checkpoint.route}, {checkpoint.file} does not repeat {call}: {name!r} "
            f"{each[name].detail}. {cause}",
        )
    return each[name]


def _check_merge(checkpoint: Checkpoint, trial: _Trial, merged: Outputs) -> None:
    """Rounding drops an update that is small beside its weight, and the file is then the base.

    What else it adds is noise, which has no part in the direction of the adapter's effect.
    """
    trained = checkpoint.trained
    if not trained.is_adapted:
        return
    untuned = runner(trained.untuned(), trained)(trial.call, trial.outputs)
    for name, tuned in trial.outputs.items():
        if not (tuned.is_floating_point() and name in merged):
            continue
        meant, got = ((each - untuned[name]).float().nan_to_num() for each in (tuned, merged[name]))
        if meant.norm() <= PRECISION[torch.float32] * tuned.float().nan_to_num(0, 0, 0).norm():
            continue
        if (lost := 1 - float((meant * got).sum() / meant.square().sum())) > _MOST_LOST:
            dtype = str(trained.dtype).removeprefix("torch.")
            raise Refusal(
                "precision_lost",
                f"Rounding the merged weights to {dtype} undoes {lost:.0%} of the adapter's effect "
                f"on {name!r}, since its updates are small beside them. Ask for 'adapter', or "
                "train longer, or hold the base in float32.",
            )


def _against_trainer(
    checkpoint: Checkpoint, part: Part, trial: _Trial, outputs: Outputs
) -> CallEntry:
    tolerance = part.first.tolerance
    own = checkpoint.rounding or OUTLIERS * tolerance.precision
    for each in () if checkpoint.limit else trial.trainers:
        if not each.is_near(outputs, own, tolerance):
            raise Refusal(
                "mismatch",
                f"{checkpoint.file} does not repeat {trial.name}: {each.name!r} is off by "
                f"{each.error(outputs):.2%}.",
            )
    errors = [each.error(outputs) for each in trial.trainers]
    against: Proof = "trainer" if errors else "rebuild"
    return CallEntry(trial.name, checkpoint.name, "matched", against, max(errors, default=None))


def _as_language_model(
    checkpoint: Checkpoint, part: Part, entry: FormatEntry, logits: Sequence[tuple[Tensor, Tensor]]
) -> FormatEntry:
    closeness, accepts = Closeness.of(logits), part.first.accept_reduced
    entry = closeness.into(entry)
    if checkpoint.limit is None or checkpoint.source is None:
        return entry
    if accepts:
        found = (objection(accepts, ["logits"], (ours,), (theirs,)) for theirs, ours in logits)
        problem = next(filter(None, found), "")
        entry = replace(entry, tolerance="accept_reduced", tolerance_used=None)
    else:
        problem = closeness.objection(checkpoint.limit)
        used = closeness.kl_divergence / checkpoint.limit.kl_divergence
        entry = replace(entry, tolerance_used=used)
    if checkpoint.size() >= checkpoint.source.size():
        problem = f"it is no smaller than {checkpoint.source.file}"
    if problem:
        raise Refusal(
            "precision_lost", f"{checkpoint.file} is refused: {problem}. {MORE_PRECISION}"
        )
    return entry
