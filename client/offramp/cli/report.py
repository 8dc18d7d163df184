"""The command that writes a run's report."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from offramp.cli.options import with_client
from offramp.client import Client
from offramp.errors import ArtifactNotFound, JobNotFound
from offramp.remote.status import JobStatus
from offramp.report.page import page
from offramp_export import manifest

_MOST_MANIFESTS = 100


@click.command()
@click.argument("run")
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Default: RUN.html"
)
@with_client
def report(client: Client, run: str, output: Path | None) -> None:
    """Write a run's metrics, stages, validation errors and failures as one HTML page."""
    history = list(client.statuses(run, include_removed=True))
    jobs = [job for job in history if not job.removed]
    summary = next((found for found in client.runs() if found.name == run), None)
    if summary is None or not jobs:
        raise JobNotFound(f"The run {run!r} has no jobs. `offramp runs` lists those that have.")

    def read(status: JobStatus) -> manifest.Manifest:
        try:
            return manifest.decode(client.job(status.id).read(manifest.NAME), status.id)
        except (ArtifactNotFound, JobNotFound):
            return manifest.Manifest()

    with ThreadPoolExecutor(8) as pool:
        sample = jobs[:: -math.ceil(len(jobs) / _MOST_MANIFESTS)]
        manifests = dict(zip((job.id for job in sample), pool.map(read, sample), strict=True))
    output = output or Path(f"{run}.html")
    output.write_text(page(summary, history, manifests), encoding="utf-8")
    click.echo(output)
