"""Everything that runs in a chaos run. The first of each kind is frozen but never killed, so that
a leak has the whole run in which to show.
"""

import os
import re
import secrets
import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.chaos import STEPS_PER_LIFE
from tests.chaos.balancer import Balancer
from tests.support import Minio, Postgres, Server, Worker
from tests.support.processes import Daemon

ROOT = Path(__file__).parents[2]
WORKER_TIMEOUT_SECONDS = 4


@dataclass
class Life:
    """One process of a trainer."""

    trainer_killed: bool = False
    uploader_killed: bool = False


class Trainer(Daemon):
    def __init__(self, folder, seat, env):
        super().__init__(folder / f"trainer-{seat}")
        self.seat, self.run, self.env = seat, f"seat-{seat}", env
        self.lives = []

    def spawn(self):
        arguments = [self.seat, len(self.lives) * STEPS_PER_LIFE, self.folder.parent]
        self.lives.append(Life())
        command = [sys.executable, "-m", "tests.chaos.trainer", *map(str, arguments)]
        return self.popen(command, env=os.environ | self.env, cwd=ROOT)

    def is_ready(self):
        return "submitted" in self.latest_log

    def submitted(self):
        """The job ids that `submit()` returned, by step."""
        found = re.findall(r"^submitted (\d+) (\S+) \.", self.log, re.MULTILINE)
        return {int(step): job_id for step, job_id in found}

    def life_at(self, step):
        return self.lives[step // STEPS_PER_LIFE]

    def uploader(self):
        with suppress(psutil.Error):
            for child in psutil.Process(self.pid).children():
                if "offramp.upload.uploader" in child.cmdline():
                    return child
        return None


class Cluster:
    def __init__(self, folder, stack: ExitStack):
        self.folder = folder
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
        self.balancer = stack.enter_context(closing(Balancer([api.port for api in self.apis])))
        self.spools = [folder / f"spool-{n}" for n in range(2)]
        self.trainers = [
            Trainer(folder, seat, self.client_env(self.spools[seat % 2])) for seat in range(3)
        ]
        for process in self.processes:
            stack.callback(process.kill)
            process.start(wait=False)
        for process in self.processes:
            process.wait_until_ready()

    @property
    def processes(self):
        return [*self.workers, *self.apis, *self.trainers]

    def client_env(self, spool):
        return {
            "OFFRAMP_ADDRESS": self.balancer.address,
            "OFFRAMP_TOKEN": self.token,
            "OFFRAMP_SPOOL_DIR": str(spool),
            "TMPDIR": str(self.temporary),
        }
