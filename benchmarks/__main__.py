"""`make bench`: runs the benchmarks, each against a fresh server, and reports them together."""

from __future__ import annotations

import logging
import os
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks import (
    backlog,
    bench,
    cluster,
    environments,
    exports,
    large,
    models,
    page,
    pretrained,
    results,
    scaling,
    serving,
    specialists,
    stalls,
    uploads,
)

BENCHMARKS: dict[str, Callable[[bench.Bench], Iterator[results.Row]]] = {
    **{name: partial(exports.one_model, name=name) for name in models.NAMES},
    "pretrained": pretrained.first_exports,
    "stall": stalls.by_model,
    "topology": stalls.by_topology,
    "overlap": stalls.lost_per_step,
    "samples": stalls.with_samples,
    "evaluation": stalls.with_evaluation,
    "cuda": stalls.on_cuda,
    "tiny": exports.tiny_model,
    "steps": uploads.disturbance,
    "bytes": uploads.changed_bytes,
    "upload": uploads.rate,
    "workers": cluster.by_workers,
    "page": page.by_jobs,
    "size": scaling.by_bytes,
    "tensors": scaling.by_tensors,
    "backlog": backlog.by_backlog,
    "flood": backlog.newest_of_many,
    "packages": environments.later_job,
    "generate": serving.generation,
    "builder": specialists.builder,
    "int8": serving.int8,
    "large": large.sharded,
    "merged": large.merged,
    "7B": large.pushed,
    "70B": large.on_meta,
}
_ON_REQUEST = ("large", "merged", "7B", "70B", "pretrained")
_FLAGS = {"packages": ["--allowed-packages", environments.PACKAGE]}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--repeats", default=3, type=click.IntRange(min=1), show_default=True)
@click.option("--out", default="build/bench", type=Path, show_default=True)
def main(names: tuple[str, ...], repeats: int, out: Path) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    libraries = {name: version(name) for name in ("torch", "onnxruntime", "transformers")}
    context = {"cores": os.cpu_count(), "python": platform.python_version(), **libraries}
    rows: list[results.Row] = []
    with tempfile.TemporaryDirectory(prefix="offramp-bench-") as scratch:
        for name in names or [name for name in BENCHMARKS if name not in _ON_REQUEST]:
            click.echo(f"Measuring {name}", err=True)
            with bench.start(Path(scratch, name), repeats, *_FLAGS.get(name, ())) as stand:
                rows += BENCHMARKS[name](stand)
            results.save(rows, context, out)
    results.print_table(rows)
    click.echo(f"JSON and a plot are in {out}.")


if __name__ == "__main__":
    main()
