"""What it saves to hash a file while it is validated.

Run as a module, this is the `offramp` command with a worker that hashes only afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from unittest import mock

from benchmarks import models
from benchmarks.bench import Bench, Export, export, start
from benchmarks.results import Row
from offramp import Exporter, cli
from offramp_export.cache.proved import SHARES
from offramp_service.worker.digests import Digests


def during_validation(bench: Bench) -> Iterator[Row]:
    subject = models.build("BERT-base")
    with (
        Exporter(run=bench.new_run(), keep_last=1) as early,
        start(bench.folder / "late", bench.repeats, module=__name__),
        Exporter(run=bench.new_run(), keep_last=1) as late,
    ):
        turns = [
            [export(exporter, subject.model, **subject.options) for exporter in (early, late)]
            for _ in range(1 + SHARES * bench.repeats)
        ]
    for what, measure in (("validating and publishing", _ending), ("later export", _whole)):
        ours, theirs = zip(*(map(measure, turn) for turn in turns[1:]), strict=True)
        yield Row(f"BERT-base: {what}", ours, "with hashing afterwards", theirs, 1)


def _ending(one: Export) -> float:
    return one.status.timings["validate"] + one.status.timings["publish"]


def _whole(one: Export) -> float:
    return one.turnaround


if __name__ == "__main__":
    with mock.patch.object(Digests, "look_ahead"):
        cli.main(prog_name="offramp")
