"""Whether a job that has just succeeded takes an alias by its rule.

It is decided in the transaction that ends the job, and writers take turns. The alias thus ends with
the best of the jobs that qualify, in whatever order they end.
"""

from __future__ import annotations

import math

from offramp_export.manifest import PYTORCH
from offramp_service.db import records
from offramp_service.db.database import Transaction
from offramp_service.db.model import Decision, Job, Rule
from offramp_service.runs import aliases, pointers

_ROUNDING = 1e-6
"""Of a score, since 0.9 less 0.89 is more than 0.01 in binary."""


def decide(tx: Transaction, job: Job, rule: Rule) -> Decision:
    own, models = (_score(job, name, rule) for name in (rule.format, PYTORCH))
    subject = f"{rule.metric} of {rule.format}"

    def kept(reason: str) -> Decision:
        return Decision(rule.alias, False, reason)

    if own is None or models is None:
        known = [f"{m} of {name}" for name, each in job.scores.items() for m in each]
        cure = f"It has {', '.join(known[:8])}." if known else "Its warnings say why."
        lacking = subject if own is None else f"{rule.metric} of {PYTORCH}"
        return kept(f"The job has no score for {lacking}. {cure}")
    if not (math.isfinite(own) and math.isfinite(models)) or job.diverged:
        what = "Its weights have diverged" if job.diverged else "A score is not finite"
        return kept(f"{what}: {subject} is {own:g}, and PyTorch's is {models:g}.")
    sign = 1 if rule.maximize else -1
    found = f"{subject} is {_spell(own)}, and PyTorch's is {_spell(models)}"
    if sign * (models - own) > rule.max_drop + _ROUNDING * abs(models) * bool(rule.max_drop):
        return kept(f"{found}. That is worse by more than {rule.max_drop:g}.")

    if (moves := aliases.history(tx, job.run, rule.alias)) and moves[-1].overrules(job):
        return kept(f"{found}, but {moves[-1].by} has moved the alias since this was submitted.")
    if (holder := records.find(tx, pointers.target(tx, job.run, rule.alias) or "")) is None:
        return Decision(rule.alias, True, f"{found}. No job had the alias.")
    theirs = _score(holder, rule.format, rule)
    if theirs is None or holder.evaluation != job.evaluation:
        why = f"has no {subject}" if theirs is None else "was scored on another set"
        return kept(
            f"{found}. Job {holder.id}, which has the alias, {why}, so the two cannot be compared. "
            f"To go on from this job, run: offramp alias {job.id} {rule.alias}"
        )
    found += f". Job {holder.id} had the alias, with {_spell(theirs)}"
    if own == theirs and records.position(holder) > records.position(job):
        return kept(f"{found}. That job is as good, and was submitted later.")
    if sign * own < sign * theirs:
        return kept(f"{found}. That job is better.")
    return Decision(rule.alias, True, f"{found}.")


def _score(job: Job, format: str, rule: Rule) -> float | None:
    value = job.scores.get(format, {}).get(rule.metric)
    return None if value is None else float(value)


def _spell(value: float) -> str:
    return f"{value:.7g}"
