"""The web page and the report for a run of 10,000 jobs, beside one of 100."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import httpx
import torch
from msgspec.structs import replace

from benchmarks.bench import Bench, export
from benchmarks.results import Row, seconds
from offramp import Exporter
from offramp_service.base.settings import Settings
from offramp_service.db import records, schema
from offramp_service.db.database import Database

_COUNTS = (100, 10_000)


def by_jobs(bench: Bench) -> Iterator[Row]:
    runs = [_run_of(bench, count) for count in _COUNTS]
    with httpx.Client(base_url=f"http://{bench.web_address}", trust_env=False) as browser:
        csrf = re.findall('value="([^"]+)"', browser.get("/sign-in").text)[0]
        browser.post("/sign-in", data={"csrf_token": csrf, "token": os.environ["OFFRAMP_TOKEN"]})

        def show(run: str) -> None:
            browser.get(f"/runs/{run}").raise_for_status()

        def report(run: str) -> None:
            command = ["-m", "offramp", "report", run, "-o", str(bench.folder / "report.html")]
            subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)

        for what, action in (("A run's page", show), ("offramp report", report)):
            turns = [
                [seconds(partial(action, run)) for run in runs] for _ in range(3 * bench.repeats)
            ]
            few, many = zip(*turns, strict=True)
            yield Row(f"{what}, {_COUNTS[1]:,} jobs", many, f"{_COUNTS[0]} jobs", few)


def _run_of(bench: Bench, count: int) -> str:
    """One real export, and copies of its row, which is far quicker than running them."""
    with Exporter(run=bench.new_run(), monitor="loss") as exporter:
        model, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        status = export(exporter, model, x, step=0, metrics={"loss": 1}).status
    database = Database.open(Settings(data_dir=bench.folder / "data"))
    with closing(database), database.write() as tx:
        real = replace(records.resolve(tx, status.id), holds_snapshot=False, due=None)
        copies = (
            replace(
                real,
                id=f"{real.id}-{step}",
                spec=replace(real.spec, step=step, metrics={"loss": 1 + step % 97 / step}),
                submit_micros=real.submit_micros + step,
            )
            for step in range(1, count)
        )
        tx.execute(schema.jobs.insert(), list(map(records.row, copies)))
    return exporter.run
