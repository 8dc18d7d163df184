"""Everything that runs in a chaos run. The first of each kind is frozen but never killed, so that
a leak has the whole run in which to show.
"""

import multiprocessing
import os
import re
import secrets
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import psutil

from tests.chaos import SERIALS_PER_LIFE, trainer
from tests.chaos.balancer import Balancer
from tests.support import Minio, Postgres, Server, Worker, release
from tests.support.processes import Daemon
from tests.support.protocol import Api, snapshot

ROOT = Path(__file__).parents[2]
WORKER_TIMEOUT_SECONDS = 4
POLICIES = (
    {},
    {"monitor": "loss", "keep_best": 3, "keep_last": 2},
    {"keep_last": 3},
    {"monitor": "loss", "mode": "max", "keep_best": 2},
)

# Importing torch afresh would be nearly all that killing a trainer costs.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([trainer.__name__])


@dataclass
class Life:
    """One process of a trainer."""

    first_serial: int = 0
    first_step: int = 0
    policy: dict = field(default_factory=dict)
    series: int = 0
    """The same for the lives among whose jobs retention may choose."""
    trainer_killed: bool = False
    uploader_killed: bool = False


@dataclass
class Restore:
    """When a write may have been forgotten."""

    began: float
    ended: float


class _Fork(_FORKS.Process):
    """With as much of `Popen` as a `Daemon` needs."""

    def poll(self):
        return self.exitcode

    def wait(self, timeout=None):
        self.join(timeout)
        return self.exitcode

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    returncode = property(poll)


class Trainer(Daemon):
    def __init__(self, folder, seat, env, convert_every):
        super().__init__(folder / f"trainer-{seat}")
        self.seat, self.run, self.env = seat, f"seat-{seat}", env
        self._convert_every = convert_every
        self.lives = []
        self._next = Life(policy=POLICIES[seat])
        self.set_clock(0)

    def spawn(self):
        """It resumes after the last step, unless `start_over` was called."""
        life, self._next = self._next, None
        if life is None:
            last = self.lives[-1]
            step = last.first_step + max(self.submitted()) - last.first_serial + 1
            life = Life(first_step=step, policy=last.policy, series=last.series)
        # The small shift keeps each life from beginning with a conversion.
        life.first_serial = len(self.lives) * SERIALS_PER_LIFE + len(self.lives)
        self.lives.append(life)
        self._log_path.touch()
        self._log_start = self._log_path.stat().st_size
        arguments = self.seat, life, self.folder, self.env, self._convert_every
        process = _Fork(target=trainer.main, args=arguments)
        process.start()
        return process

    def start_over(self, policy):
        self._next = Life(policy=policy, series=self.lives[-1].series + 1)

    def set_clock(self, seconds_ahead):
        (self.folder / "new-clock").write_text(str(seconds_ahead))
        (self.folder / "new-clock").replace(self.folder / "clock")

    def is_ready(self):
        return "submitted" in self.latest_log

    def submitted(self):
        """The job ids that `submit()` returned, by serial."""
        found = re.findall(r"^submitted (\d+) (\S+) \.", self.log, re.MULTILINE)
        return {int(serial): job_id for serial, job_id in found}

    def life_at(self, serial):
        return self.lives[serial // SERIALS_PER_LIFE]

    def uploader(self):
        with suppress(psutil.Error):
            for child in psutil.Process(self.pid).children():
                if "offramp.upload.uploader" in child.cmdline():
                    return child
        return None


class Cluster:
    def __init__(self, folder, stack: ExitStack, convert_every):
        self.folder, self.convert_every = folder, convert_every
        self.restores = []
        self.protected = set()
        """The ids of the jobs that were given a pin or an alias."""
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.postgres = stack.enter_context(Postgres())
        self.minio = stack.enter_context(Minio(folder / "minio"))
        self.token = secrets.token_hex(16)
        self.env = {
            **self.postgres.new_database(),
            **self.minio.new_bucket(),
            "TMPDIR": self.temporary,
            "OFFRAMP_WORKER_TIMEOUT_SECONDS": WORKER_TIMEOUT_SECONDS,
            "OFFRAMP_STARTUP_SECONDS": 120,
            "OFFRAMP_WARM_START": True,
            "OFFRAMP_JOB_THREADS": 1,
            # Workers die here far more often than any job could be blamed for.
            "OFFRAMP_MAX_ATTEMPTS": 100,
        }
        self.apis = [
            Server(folder / f"api-{n}", "--workers", 0, env=self.env, token=self.token)
            for n in range(2)
        ]
        self.workers = [Worker(folder / f"worker-{n}", env=self.env) for n in range(2)]
        self.workers[1].env["OFFRAMP_WARM_START"] = False  # It often dies before it would convert.
        old_env = self.env | release.installed(folder / "release") | {"OFFRAMP_WARM_START": False}
        old_api = Server(folder / "old-api", "--workers", 0, env=old_env, token=self.token)
        self.old = [old_api, Worker(folder / "old-worker", env=old_env)]
        for process in self.old:
            stack.callback(process.kill)
            process.start()
        self.inherited = {}
        """The weights of each job that the old release has accepted."""
        submitting = threading.Thread(target=self._submit_until_upgraded, daemon=True)
        submitting.start()
        ports = [api.port for api in (*self.apis, old_api)]
        self.balancer = stack.enter_context(closing(Balancer(ports)))
        self.spools = [folder / f"spool-{n}" for n in range(2)]
        self.trainers = [
            Trainer(folder, seat, self.client_env(self.spools[seat % 2]), convert_every)
            for seat in range(3)
        ]
        for process in self.processes:
            stack.callback(process.kill)
            process.start(wait=False)
        for process in self.processes:
            process.wait_until_ready()
        submitting.join(60)
        assert self.inherited
        assert not submitting.is_alive(), "The old release still accepts jobs."

    def _submit_until_upgraded(self):
        with closing(Api(self.old[0])) as api, suppress(grpc.RpcError):
            while True:
                data = secrets.token_bytes(100)
                self.inherited[api.submit("released", snapshot(data)).id] = data
                time.sleep(0.1)

    def removed(self):
        """The ids of the jobs that retention has removed, which the witness judges."""
        services = (*self.apis, *self.workers)
        return {event["job_id"] for each in services for event in each.events("job deleted")}

    @property
    def processes(self):
        return [*self.workers, *self.apis, *self.trainers]

    def objects(self, prefix=""):
        """The bucket's objects, by their keys within the storage."""
        bucket, _, root = self.env["OFFRAMP_STORAGE_URL"].removeprefix("s3://").partition("/")
        listing = {"bucket_name": bucket, "prefix": prefix and f"{root}/{prefix}"}
        stored = self.minio.client().list_objects(**listing, recursive=True)
        return {each.object_name.removeprefix(f"{root}/"): each for each in stored}

    def client_env(self, spool):
        return {
            "OFFRAMP_ADDRESS": self.balancer.address,
            "OFFRAMP_TOKEN": self.token,
            "OFFRAMP_SPOOL_DIR": str(spool),
            "TMPDIR": str(self.temporary),
        }
