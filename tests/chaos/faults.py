"""Each fault breaks something, waits, and mends it. It returns False if it found nothing to break.

The lanes run side by side, so faults overlap, but no two lanes touch the same process.
"""

import signal
import time
from contextlib import suppress

import psutil

from tests.chaos.cluster import WORKER_TIMEOUT_SECONDS

_PATIENCE_SECONDS = 30


def _wait_for(find):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def _crash(process, seconds):
    process.kill()
    time.sleep(seconds)
    process.start()
    return True


def _freeze(process, seconds):
    with suppress(psutil.NoSuchProcess):
        process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        process.send_signal(signal.SIGCONT)
        return True
    return False


def _is_in_a_job(worker):
    """Idle, it has only a fork server and a keeper that stands by."""
    return len(psutil.Process(worker.pid).children(recursive=True)) >= 3


def kill_trainer(cluster, random):
    trainer = random.choice(cluster.trainers[1:])
    trainer.lives[-1].trainer_killed = True
    return _crash(trainer, 0)


def kill_uploader(cluster, random):
    trainer = random.choice(cluster.trainers[1:])
    if uploader := _wait_for(trainer.uploader):
        trainer.lives[-1].uploader_killed = True
        _next_submit(trainer, random)
        uploader.kill()
    return bool(uploader)


def kill_trainer_and_uploader(cluster, random):
    trainer = random.choice(cluster.trainers[1:])
    if not (uploader := _wait_for(trainer.uploader)):
        return False
    trainer.lives[-1].trainer_killed = trainer.lives[-1].uploader_killed = True
    _next_submit(trainer, random)
    trainer.kill()
    with suppress(psutil.NoSuchProcess):
        uploader.kill()
    return _crash(trainer, 0)


def _next_submit(trainer, random):
    """Returns while the uploader is likely to be spooling or sending."""
    delay, before = random.uniform(0, 0.1), len(trainer.submitted())
    _wait_for(lambda: len(trainer.submitted()) > before)
    time.sleep(delay)


def freeze_trainer(cluster, random):
    return _freeze(random.choice(cluster.trainers), random.uniform(1, 4))


def freeze_uploader(cluster, random):
    trainer, seconds = random.choice(cluster.trainers), random.uniform(1, 6)
    _next_submit(trainer, random)
    uploader = _wait_for(trainer.uploader)
    return bool(uploader) and _freeze(uploader, seconds)


def kill_api(cluster, random):
    return _crash(cluster.apis[1], random.uniform(0, 2))


def freeze_api(cluster, random):
    return _freeze(random.choice(cluster.apis), random.uniform(1, 6))


def cut_upload(cluster, random):
    return cluster.balancer.cut_an_upload(_PATIENCE_SECONDS)


def kill_worker(cluster, random):
    worker, seconds = cluster.workers[1], random.uniform(0, 2)
    return _wait_for(lambda: _is_in_a_job(worker)) and _crash(worker, seconds)


def freeze_worker(cluster, random):
    """For long enough that its job moves, so that it wakes to a job that is no longer its own."""
    worker, seconds = random.choice(cluster.workers), WORKER_TIMEOUT_SECONDS * random.uniform(1, 2)
    return _wait_for(lambda: _is_in_a_job(worker)) and _freeze(worker, seconds)


def crash_postgres(cluster, random):
    return _crash(cluster.postgres, random.uniform(0, 4))


def crash_minio(cluster, random):
    return _crash(cluster.minio, random.uniform(0, 4))


# Each with the longest calm between two of its faults, in seconds.
LANES = (
    ((kill_trainer, kill_uploader, kill_trainer_and_uploader, freeze_trainer, freeze_uploader), 3),
    ((kill_api, freeze_api, cut_upload), 6),
    ((kill_worker, freeze_worker), 10),
    ((crash_postgres, crash_minio), 16),
)
