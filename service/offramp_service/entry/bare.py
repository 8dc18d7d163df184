"""The sandbox's entry for jobs that bring packages. Its fork server loads none of those."""

import gc

from offramp_export.job import run
from offramp_service.entry import warmup

__all__ = ["preload", "run", "warm_up"]

warm_up = warmup.warm_up_own_libraries


def preload() -> None:
    warmup.preload()
    gc.freeze()
