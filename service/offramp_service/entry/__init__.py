"""What a sandbox's fork server loads, and each job's process then runs."""

from offramp_export.job import run
from offramp_service.entry.warmup import warm_up

__all__ = ["run", "warm_up"]
