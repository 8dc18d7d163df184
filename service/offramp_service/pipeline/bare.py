"""The sandbox's entry for jobs that bring packages. Its fork server loads none of those."""

import gc

from offramp_service.pipeline import warmup
from offramp_service.pipeline.main import run

__all__ = ["preload", "run", "warm_up"]

warm_up = warmup.warm_up_own_libraries


def preload() -> None:
    warmup.preload()
    gc.freeze()
