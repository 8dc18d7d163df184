"""Whether a lower or a higher value of a metric is better, as far as its name says."""

from __future__ import annotations

import re
from typing import Literal

Mode = Literal["min", "max"]

_WORDS: dict[Mode, re.Pattern[str]] = {
    "min": re.compile(
        r"loss(es)?|err(ors?)?|nll|perplexity|ppl|bp[bcd]|r?msl?e|mae|s?mape|[wce]er|ece|brier"
        r"|f[iv]d|kid|lpips|kl|cost|f[np]r"
    ),
    "max": re.compile(
        r"(acc(uracy)?|m?ap|rouge|bleu)\d*|top\d+|f1|fbeta|auc|auroc|auprc|precision|recall|m?iou"
        r"|dice|jaccard|r2|mcc|correlation|pearsonr?|spearmanr?|kappa|sacrebleu|rougel|lsum|meteor"
        r"|chrf|match|mrr|ndcg|psnr|ssim|rewards?"
    ),
}
_QUALIFIER = re.compile(
    r"val(id(ation)?)?|eval|dev|test|train|epoch|step|ema|score|mean|avg|m[ai]cro|weighted|at|\d+|."
)
_TURNING = re.compile(r"neg(ative)?|inv(erse)?|minus|drop|gap|diff|delta|std|var")


def of_name(metric: str) -> Mode | None:
    """It goes by the last word that counts. None unless that is clear, since a wrong guess would
    delete the best models.
    """
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub(r"(?<![^\W_])1 ?-", "minus ", metric))
    words = [w for w in re.findall(r"[a-z0-9]+", spaced.lower()) if not _QUALIFIER.fullmatch(w)]
    if not words or any(map(_TURNING.fullmatch, words)):
        return None
    said = [mode for word in words for mode, known in _WORDS.items() if known.fullmatch(word)]
    if words[-1] in ("loss", "error") or (words[0] == "loss" and "max" not in said):
        return "min"  # As in `dice_loss` and `loss/total`.
    is_clear = len(set(said)) == 1 and _WORDS[said[0]].fullmatch(words[-1])
    return said[0] if is_clear else None
