"""The real handlers, attempts and janitor in the test's own thread, so that it sets their order."""

import json
import re
import secrets
import shutil
import time
from contextlib import ExitStack

import sqlalchemy as sa

from offramp.v1 import export_pb2 as pb
from offramp_service.api import transfers
from offramp_service.api.handlers import Handlers
from offramp_service.api.tokens import Caller, Role
from offramp_service.backend import open_backend
from offramp_service.base.settings import ServeSettings
from offramp_service.blobs import chunks
from offramp_service.db.model import Digest
from offramp_service.db.schema import jobs
from offramp_service.worker.attempt import Attempt
from offramp_service.worker.claim import Claim
from offramp_service.worker.resources import Resources
from tests.support.protocol import digest, snapshot

RUN = "run"
BROKEN = {"snapshot.json": b"{"}


class Service:
    """With SQLite and a folder. Its jobs hold weights alone, and all belong to one run."""

    def __init__(self, folder, run=RUN):
        self.run = run
        self.settings = ServeSettings(data_dir=folder / "data")
        self.storage = folder / "data" / "storage"
        self._database, self._backup = folder / "data" / "offramp.db", folder / "backup.db"
        self._stack = ExitStack()

    def start(self, **options):
        self.backend = self._stack.enter_context(open_backend(self.settings, **options))
        self._resources = Resources(self.settings, self.backend)
        self._handlers = Handlers(self.settings, self.backend)

    def stop(self):
        self._stack.close()

    def back_up(self):
        self.stop()
        shutil.copy(self._database, self._backup)
        self.start()

    def restore(self, **options):
        """With `serves=False` it is as if the database was swapped under a running server."""
        self.stop()
        shutil.copy(self._backup, self._database)
        self.start(**options)

    def lose_database(self, **options):
        self.stop()
        self._database.unlink()
        self.start(**options)

    def call(self, method, **fields):
        return self.send(method, getattr(pb, f"{method}Request")(**fields))

    def send(self, method, request):
        handler = getattr(self._handlers, re.sub("(?<=.)(?=[A-Z])", "_", method).lower())
        return handler(request, Caller(Role.CODE, b"test"))

    def submit(self, step, loss=None, *, at=None, age=0, files=None, job_id=None, **spec):
        """`at` is what the trainer's clock showed, and `age` how long ago that was."""
        files = files or snapshot()
        for data in files.values():
            self.put(data)
        spec = pb.JobSpec(
            run=self.run, step=step, metrics={} if loss is None else {"loss": loss}, **spec
        )
        spec.submit_time.FromNanoseconds(int((at or time.time()) * 1e9))
        return self.call(
            "CreateJob",
            job_id=job_id or secrets.token_hex(8),
            spec=spec,
            files=[pb.File(name=name, chunks=[digest(data)]) for name, data in files.items()],
            upload_seconds=age,
        ).job

    def claim(self):
        """Take the ticket that DBOS would deliver next."""
        oldest = sa.select(sa.func.min(jobs.c.ticket)).where(jobs.c.state == "queued")
        with self.backend.database.read() as tx:
            ticket = tx.execute(oldest).scalar()
        claim = Claim(self.backend.database, ticket)
        return ticket and (claim, claim.start("worker"))

    def attempt(self, claim, job):
        with ExitStack() as cleanup:
            return Attempt(self.settings, self.backend, self._resources, job, claim).run(cleanup)

    def work(self, most=1000):
        """Run queued jobs, and return their steps."""
        steps = []
        while len(steps) < most and (claimed := self.claim()):
            claim, job = claimed
            result = self.attempt(claim, job)
            with self.backend.database.write() as tx:
                self.backend.lifecycle.finish(tx, claim.held(tx), result)
            steps.append(job.spec.step)
        self.sweep()
        return steps

    def sweep(self):
        self.backend.janitor.sweep()

    def export(self, *arguments, **options):
        job = self.submit(*arguments, **options)
        self.work()
        return next(each for each in self.jobs(include_removed=True) if each.id == job.id)

    def launch(self, losses, first_step=0, *, as_released=False, **policy):
        """Export one job for each loss. The first release's client names no launch."""
        launch = None if as_released else {"id": secrets.token_hex(4), "first_step": first_step}
        return [
            self.export(step, loss, policy=policy, launch=launch)
            for step, loss in enumerate(losses, first_step)
        ]

    def job(self, name):
        return self.call("GetJob", job=name).job

    def jobs(self, **fields):
        return list(self.call("ListJobs", run=self.run, page_size=1000, **fields).jobs)

    def kept(self):
        """The step and loss of each export. The database and the storage must agree on them."""
        exports = [job for job in self.jobs() if job.artifacts]
        folders = {path.parent for path in self.storage.glob(f"runs/{self.run}/*/manifest.json")}
        assert {f"{folder}/" for folder in folders} == {job.location for job in exports}
        return [(job.spec.step, job.spec.metrics.get("loss")) for job in exports]

    def steps(self):
        return [step for step, _ in self.kept()]

    def pointer(self, name):
        """The job that the storage's pointer names, with its files, as the database does."""
        contents = json.loads((self.storage / "runs" / self.run / f"{name}.json").read_bytes())
        job = self.job(f"{self.run}@{name}")
        folder = self.storage / "runs" / self.run / contents["folder"]
        assert (job.id, job.location) == (contents["job_id"], f"{folder}/")
        assert {path.name for path in folder.iterdir()} == set(contents["files"])
        return job

    def put(self, data):
        chunk = Digest(digest(data).sha256, len(data))
        with self.backend.database.read() as tx:
            is_missing = chunks.missing(tx, [chunk])
        if is_missing:
            (path := self.backend.scratch.new_path()).write_bytes(data)
            transfers.store(self.backend, chunk, path, 60)
            path.unlink()
