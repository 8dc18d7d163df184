"""Warm, disposable and confined processes, one for each job.

    worker ── fork server ── supervisor ── job

The fork server imports the libraries once. For each job it forks a supervisor, which forks the
job's process, holds it to its limits, and kills whatever is left of it. Only the job's process runs
the submitter's code. Each helper ends when its socket to the worker closes, so none outlives the
worker, however that dies.
"""

from offramp_service.sandbox.kernel import SandboxError
from offramp_service.sandbox.limits import Limits
from offramp_service.sandbox.runner import Outcome, Preload, Sandbox

__all__ = ["Limits", "Outcome", "Preload", "Sandbox", "SandboxError"]
