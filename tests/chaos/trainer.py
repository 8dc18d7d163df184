"""One life of a trainer.

It submits once, and then follows the files that appear in the run's folder: `go`, `slow`, `rest`
and `leave`. Its clock is off by the seconds in the file `clock` of its own folder.
"""

import os
import time
from itertools import count

import torch

from offramp import Exporter
from tests.chaos import loss
from tests.chaos.model import Net, example, formats

_STEP_SECONDS = 3
"""For each job that is converted."""
_LEAST_SECONDS = 0.3
_MOST_SECONDS = 20
"""While there is a backlog. Without such a brake, a busy machine never catches up."""


def main(seat, life, folder, env, convert_every):
    os.environ.update(env)
    with (folder / "log").open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    _misread_the_clock(folder / "clock")
    torch.set_num_threads(1)
    model, signs = Net(), folder.parent
    with Exporter(run=f"seat-{seat}", **life.policy) as exporter:
        for serial, step in zip(count(life.first_serial), count(life.first_step)):
            if (signs / "rest").exists():
                break
            about = {"step": step, "name": str(serial), "metrics": {"loss": loss(serial)}}
            model.learn(seat, serial)
            if wanted := formats(serial, convert_every):
                job = exporter.submit(model, (example(),), formats=wanted, **about)
            else:
                job = exporter.submit(None, state_dict=model.trained(), formats=(), **about)
            model.learn(seat, serial + 1)
            print(f"\nsubmitted {serial} {job.id} .", flush=True)
            due = time.monotonic() + _MOST_SECONDS
            time.sleep(max(_LEAST_SECONDS, _STEP_SECONDS / convert_every))
            while (signs / "slow").exists() and time.monotonic() < due:
                time.sleep(0.1)
            _wait_for(signs / "go")
        _wait_for(signs / "leave")


def _misread_the_clock(file):
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + int(file.read_text()) * 10**9
    time.time = lambda: time.time_ns() / 1e9


def _wait_for(file):
    while not file.exists():
        time.sleep(0.1)
