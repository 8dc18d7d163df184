"""Keeps jobs running for as long as a test likes, at no cost: they cannot store their files."""

import secrets
from contextlib import contextmanager

from offramp.v1 import export_pb2 as pb
from tests.support import eventually
from tests.support.protocol import snapshot


@contextmanager
def unplugged(folder):
    away = folder.rename(folder.with_name("unplugged"))
    try:
        yield
    finally:
        away.rename(folder)


@contextmanager
def stalled(storage):
    """A file lies where the folder of the exports belongs. It must have none yet."""
    (storage / "runs").touch(exist_ok=False)
    try:
        yield
    finally:
        (storage / "runs").unlink()


def prepare(api, run, files=None):
    """Upload a snapshot, and return a function that creates its job and returns the id."""
    uploaded = api.upload(files or snapshot())
    return lambda: (
        api.CreateJob(job_id=secrets.token_hex(8), spec={"run": run}, files=uploaded).job.id
    )


def await_running(api, job_id):
    eventually(lambda: api.job(job_id).state == pb.JOB_STATE_RUNNING)
    return job_id
