"""One attempt at a job: assemble its snapshot, run its process, publish."""

from __future__ import annotations

import dataclasses
import hashlib
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from offramp.errors import SnapshotError
from offramp.snapshot.format.description import FILES, WEIGHTS, Description
from offramp.snapshot.format.divergence import first_diverged_in
from offramp_export import manifest
from offramp_export.manifest import Failure
from offramp_export.workspace import DISK_FULL, FULL_BYTES, JobConfig, Report, Workspace
from offramp_service.backend import Backend
from offramp_service.base import metrics
from offramp_service.base.errors import DiskFull, Outage, disk_errors
from offramp_service.base.scratch import remove_tree
from offramp_service.base.settings import Settings
from offramp_service.blobs import chunks
from offramp_service.blobs.reading import DamagedChunk
from offramp_service.db import records
from offramp_service.db.model import Digest, Job, Result, State
from offramp_service.jobs import lineage, manifests, pools
from offramp_service.jobs.reindex.survey import lacking
from offramp_service.sandbox import Outcome
from offramp_service.storage.layout import MANIFEST
from offramp_service.worker import graph_cache
from offramp_service.worker.claim import Claim, Halted
from offramp_service.worker.packages.environments import Provision
from offramp_service.worker.resources import Resources
from offramp_service.worker.snapshot import StoredSnapshot, TooLarge

_THREADS = 4
_POLL_SECONDS = 0.1
_DIVERGED = (
    "The weights have diverged: {!r} is not finite. This job displaces no healthy one, and "
    "`latest`, `best` and `restore` pass it over while the run has any."
)


class Misplaced(Exception):
    """Another pool of workers fits the job better. Nothing has been written."""

    def __init__(self, route: pools.Route) -> None:
        self.route = route


class Premature(Exception):
    """The job's proof depends on one that has yet to start. Nothing has been written."""

    def __init__(self, witness: str) -> None:
        self.witness = witness


class Attempt:
    def __init__(
        self, settings: Settings, backend: Backend, resources: Resources, job: Job, claim: Claim
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._resources = resources
        self._job = job
        self._claim = claim
        self._provision = Provision()
        self._workspace = Workspace(backend.scratch.new_path())
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="transfer")
        self._digests: dict[str, Future[Digest]] = {}
        self._writes: list[Future[None]] = []

    def run(self, cleanup: ExitStack) -> Result:
        """The workspace goes when `cleanup` closes, so that the result need not wait for that."""
        try:
            with disk_errors("its data folder"):
                return self._export(cleanup)
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _export(self, cleanup: ExitStack) -> Result:
        began = time.monotonic()
        if not self._claim.patiently(partial(self._backend.guard.change, self._claim.held)):
            raise Halted
        try:
            snapshot = StoredSnapshot(self._backend, self._job, self._claim, self._pool)
            self._set_up(snapshot.needs(), cleanup)
            description = snapshot.write(self._workspace.snapshot, self._settings.job_input_bytes)
        except SnapshotError as error:
            return Result(Failure("bad_snapshot", str(error)), "rebuild")
        except TooLarge as error:
            return Result(Failure("too_large", str(error)), "rebuild")
        except DamagedChunk as error:
            if error.key:
                with self._backend.database.write() as tx:
                    chunks.drop_damaged(tx, error.digest.sha256, error.key)
            return Result(Failure("damaged_storage", str(error)), "rebuild")
        assembly = time.monotonic() - began

        converts = description.architecture is not None and description.options.formats != ()
        if converts and not self._job.verdict:
            # First, since its commit would wait for the weights to reach a disk that both share.
            self._brief(description)
        # The weights do not pass through the job's process, so no crash there can lose them.
        self._publish(self._workspace.snapshot, WEIGHTS, snapshot.publish)
        scan = self._pool.submit(first_diverged_in, self._workspace.snapshot / WEIGHTS)
        outcome = self._convert() if converts else Outcome(Report(), "")
        report = outcome.report.beside(description.files)

        began = time.monotonic()
        self._claim.keep_going("publish")
        for name in () if report.failure else report.artifacts:
            self._publish(self._workspace.output, name)
        for name in () if report.failure else description.files:
            self._publish(self._workspace.snapshot / FILES, name)
        for key in report.graph_keys:
            self._write(
                graph_cache.keep,
                self._backend,
                self._job,
                self._workspace,
                key,
                len(report.graph_keys),
            )
        for write in self._writes:
            write.result()
        for name in () if report.failure or self._job.spec.dry_run else report.weights_as:
            keys = (f"{self._job.draft}{each}" for each in (WEIGHTS, name))
            self._claim.patiently(partial(self._backend.storage.alias, *keys))
            self._digests[name] = self._digests[WEIGHTS]
        diverged = scan.result()
        result = Result(
            failure=report.failure,
            stage=report.stage,
            warnings=(*report.warnings, *([_DIVERGED.format(diverged)] if diverged else [])),
            diverged=diverged is not None,
            graph_reused=report.graph_reused,
            proof=report.proof,
            proved_by=report.manifest.proved_by,
            scores=report.manifest.scores,
            evaluation=report.manifest.evaluation,
            artifacts={name: digest.result() for name, digest in self._digests.items()},
            timings={
                **report.timings,
                "rebuild": assembly + report.timings.get("rebuild", 0),
                "publish": time.monotonic() - began,
            },
            log=outcome.log,
        )
        return result if self._job.spec.dry_run else self._seal(result, description, report)

    def _set_up(self, needs: pools.Needs, cleanup: ExitStack) -> None:
        own = self._resources.pool
        if any(own.misfit(needs)) and self._job.pool != own.name:
            with self._backend.database.read() as tx:
                route = pools.route(tx, needs, own)
            if route.pool != own:
                raise Misplaced(route)
        if not (own.misfit(needs).fatal or self._job.verdict):
            self._provision = self._resources.environments.provide(
                needs, self._claim.check, cleanup
            )
        if standby := self._provision.standby:
            self._workspace = standby.workspace
        else:
            cleanup.callback(remove_tree, self._workspace.root)
            self._workspace.create()

    def _brief(self, description: Description) -> None:
        """Give the job's process its settings, and what the run's earlier jobs have left."""
        while witness := (
            earlier := self._claim.patiently(partial(self._inherit, description))
        ).awaited:
            if witness.state is not State.RUNNING:
                raise Premature(witness.id)
            self._claim.halted.wait(_POLL_SECONDS)
            self._claim.check()
        job, spec = self._job, self._job.spec
        labels = manifest.labels(job.id, job.run, spec.step, spec.metrics)
        turn = self._claim.patiently(self._turn)
        config = JobConfig(
            self._settings.allowed_factories, labels, turn, earlier.proved_by, earlier.refuted
        )
        self._workspace.config.write_bytes(msgspec.json.encode(config))
        self._claim.patiently(partial(graph_cache.fetch, self._backend, self._job, self._workspace))

    def _convert(self) -> Outcome:
        if self._job.verdict:
            return Outcome(Report(self._job.verdict, "rebuild"), "")
        standby = self._provision.standby
        run = standby.run if standby else partial(self._resources.sandbox.run, self._workspace)
        outcome = run(self._claim.keep_going)
        if outcome.stopped:
            raise Halted
        failure = outcome.report.failure
        if failure is None:
            metrics.CONVERSIONS.labels("reused" if outcome.report.graph_reused else "new").inc()
        elif failure.code == DISK_FULL or shutil.disk_usage(self._workspace.root).free < FULL_BYTES:
            raise DiskFull("The server's disk is full: there is no room in its data folder.")
        return dataclasses.replace(outcome, report=self._provision.told_in(outcome.report))

    def _inherit(self, description: Description) -> lineage.Inherited:
        with self._backend.database.read() as tx:
            return lineage.inherited(tx, self._job, description.lineage)

    def _turn(self) -> int:
        with self._backend.database.read() as tx:
            return records.count_successes(tx, self._job.run)

    def _publish(
        self, folder: Path, name: str, store: Callable[[str, Path], None] | None = None
    ) -> None:
        """Begin to hash and to store a file."""
        if not self._job.spec.dry_run:
            self._digests[name] = self._pool.submit(_digest, folder / name)
            store = store or self._backend.storage.put_file
            self._write(store, f"{self._job.draft}{name}", folder / name)

    def _write(self, action: Callable[..., None], *arguments: object) -> None:
        self._writes.append(self._pool.submit(self._claim.patiently, partial(action, *arguments)))

    def _confirm_stored(self, artifacts: dict[str, Digest]) -> None:
        """A success lets retention delete an older export, so the storage's word is checked."""
        draft = self._job.draft or ""
        entries = self._claim.patiently(partial(self._backend.storage.entries, draft))
        if absent := lacking({each.key.removeprefix(draft): each for each in entries}, artifacts):
            self._claim.check()
            raise Outage(f"The storage accepted {', '.join(absent)}, and does not have it whole.")

    def _seal(self, result: Result, description: Description, report: Report) -> Result:
        """Store the manifest. It comes last, so a folder that has one is complete."""
        self._confirm_stored(result.artifacts)
        data = manifests.describe(self._job, result, description.versions, report.manifest).encode()
        key = f"{self._job.draft}{MANIFEST}"
        self._claim.patiently(partial(self._backend.storage.put, key, data))
        artifacts = result.artifacts | {
            MANIFEST: Digest(hashlib.sha256(data).hexdigest(), len(data))
        }
        metrics.PUBLISHED_BYTES.inc(sum(digest.size for digest in artifacts.values()))
        return replace(result, artifacts=artifacts)


def _digest(path: Path) -> Digest:
    with path.open("rb", buffering=0) as file:
        return Digest(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())
