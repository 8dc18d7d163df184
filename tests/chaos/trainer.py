"""`python -m tests.chaos.trainer SEAT FIRST_STEP FOLDER`.

It submits once, and then follows the files that appear in the folder: `go`, `rest` and `leave`.
"""

import sys
import time
from pathlib import Path

import torch

from offramp import Exporter
from tests.chaos import STEPS_PER_LIFE
from tests.chaos.model import Net, example

_STEP_SECONDS = 3


def main(seat, first_step, folder):
    torch.set_num_threads(1)
    model = Net()
    with Exporter(run=f"seat-{seat}") as exporter:
        for step in range(first_step, first_step + STEPS_PER_LIFE):
            if (folder / "rest").exists():
                break
            formats = ("onnx",) if step % 4 else ("onnx", "torchscript")
            job = exporter.submit(model.learn(seat, step), (example(),), step=step, formats=formats)
            model.learn(seat, step + 1)
            print(f"\nsubmitted {step} {job.id} .", flush=True)
            time.sleep(_STEP_SECONDS)
            _wait_for(folder / "go")
        _wait_for(folder / "leave")


def _wait_for(file):
    while not file.exists():
        time.sleep(0.1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
