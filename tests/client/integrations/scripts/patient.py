"""Rank 0 waits for its exports for longer than a collective may last."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from offramp import Job
from offramp.integrations.driver import Driver, Progress

dist.init_process_group("gloo")
dist.barrier()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=6))
wait = Job.wait
Job.wait = lambda *arguments: time.sleep(8) or wait(*arguments)

driver = Driver(None, run="patient", check=True, raise_on_error=True, formats=["onnx"])
driver.begin(torch.nn.Linear(2, 2), torch.ones(1, 2), 0, tuple, print)
driver.after_epoch(Progress(1, 0, {}), validates=False)
driver.end()
print("ended", flush=True)
dist.destroy_process_group()  # Or a thread of gloo may abort the process as Python exits.
