"""Each fault breaks something, waits, and mends it. It returns False if it found nothing to break.

The lanes run side by side, so faults overlap, but no two lanes touch the same process.
"""

import signal
import time
from contextlib import closing, suppress

import grpc
import psutil

from offramp.v1 import export_pb2 as pb
from tests.chaos.cluster import POLICIES, WORKER_TIMEOUT_SECONDS, Restore
from tests.support import eventually
from tests.support.protocol import Api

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


def _await_a_job(worker):
    process, log = psutil.Process(worker.pid), worker.folder / "log"
    with log.open("rb") as lines:
        lines.seek(0, 2)
        # Idle, it has only a fork server and a keeper that stands by.
        return _wait_for(
            lambda: b"job started" in lines.read() or len(process.children(recursive=True)) >= 3
        )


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


def launch_again(cluster, random):
    """From the first step and under the same policy."""
    return _start_over(cluster, cluster.trainers[1], cluster.trainers[1].lives[-1].policy)


def change_policy(cluster, random):
    trainer = cluster.trainers[2]
    others = [policy for policy in POLICIES if policy != trainer.lives[-1].policy]
    return _start_over(cluster, trainer, random.choice(others))


def _start_over(cluster, trainer, policy):
    trainer.lives[-1].trainer_killed = True
    trainer.start_over(policy)
    _crash(trainer, 0)

    # Until the storage shows this launch, nothing could tell that the next one resumes it.
    def is_published():
        with suppress(grpc.RpcError):
            found = api.ListJobs(run=trainer.run, states=[pb.JOB_STATE_SUCCEEDED], **newest)
            return any(int(job.spec.name) >= trainer.lives[-1].first_serial for job in found.jobs)

    newest = {"newest_first": True, "page_size": 1}
    with closing(Api(cluster.apis[0])) as api:
        return eventually(is_published, timeout=300, interval=0.5)


def jump_clock(cluster, random):
    random.choice(cluster.trainers).set_clock(random.choice([-86_400, -600, 0, 600, 86_400 * 365]))
    return True


def kill_api(cluster, random):
    return _crash(cluster.apis[1], random.uniform(0, 2))


def restart_api(cluster, random):
    """As a rolling update does, with SIGTERM."""
    return cluster.apis[1].restart()


def restart_worker(cluster, random):
    worker = cluster.workers[1]
    return _await_a_job(worker) and worker.restart()


def end_the_upgrade(cluster, random):
    """Stop one of the old release's processes, which have gone on since the migration."""
    running = [process for process in cluster.old if process.running]
    if running:
        random.choice(running).stop()
    return bool(running)


def freeze_api(cluster, random):
    return _freeze(random.choice(cluster.apis), random.uniform(1, 6))


def cut_upload(cluster, random):
    return cluster.balancer.cut_an_upload(_PATIENCE_SECONDS)


def kill_worker(cluster, random):
    worker, seconds = cluster.workers[1], random.uniform(0, 2)
    return _await_a_job(worker) and _crash(worker, seconds)


def freeze_worker(cluster, random):
    """For long enough that its job moves, so that it wakes to a job that is no longer its own."""
    worker, seconds = random.choice(cluster.workers), WORKER_TIMEOUT_SECONDS * random.uniform(1, 2)
    return _await_a_job(worker) and _freeze(worker, seconds)


def crash_postgres(cluster, random):
    return _crash(cluster.postgres, random.uniform(0, 4))


def crash_minio(cluster, random):
    return _crash(cluster.minio, random.uniform(0, 4))


def restore_backup(cluster, random):
    """Under running servers. Between the backup and its return, jobs succeed and are protected."""
    postgres, began = cluster.postgres, time.time()
    postgres.kill()
    postgres.back_up()
    postgres.start()
    with closing(Api(cluster.apis[0])) as api:
        before = _latest(api)
        struck = _wait_for(lambda: _latest(api) not in (None, before) or time.sleep(0.2))
        with suppress(grpc.RpcError):
            alias = f"release-{len(cluster.restores)}"
            cluster.protected.add(api.SetAlias(job="seat-1@latest", alias=alias).job.id)
            cluster.protected.add(api.PinJob(job="seat-2@latest", pinned=True).job.id)
    time.sleep(random.uniform(0, 3))
    postgres.kill()
    postgres.restore()
    postgres.start()
    cluster.restores.append(Restore(began, time.time()))
    return bool(struck)


def _latest(api):
    with suppress(grpc.RpcError):
        return api.job("seat-1@latest").id


_OF_TRAINERS = (kill_trainer, kill_uploader, kill_trainer_and_uploader, freeze_trainer)
# Each with the longest calm between two of its faults, in seconds.
LANES = (
    ((*_OF_TRAINERS, freeze_uploader, launch_again, change_policy), 3),
    ((kill_api, restart_api, freeze_api, cut_upload), 6),
    ((kill_worker, restart_worker, freeze_worker), 10),
    ((crash_postgres, crash_minio, restore_backup), 16),
    ((jump_clock,), 20),
    ((end_the_upgrade,), 30),
)
