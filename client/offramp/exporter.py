"""The one object that a training loop needs."""

from __future__ import annotations

import dataclasses
import gc
import logging
import os
import threading
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self, Unpack

import msgspec
from torch import nn

from offramp import names, ranks, request, settings
from offramp.check import CheckReport, TensorInfo
from offramp.connection import Connection
from offramp.errors import ExportFailed, UsageError
from offramp.job import Job
from offramp.request import ConversionOptions, ExportOptions
from offramp.session import CLOSE_PATIENCE_SECONDS, Session
from offramp.snapshot import take, weights
from offramp.snapshot.capture import Capturer
from offramp.snapshot.description import EXTRAS
from offramp.snapshot.tensorfile import DTYPES
from offramp.status import JobError, JobState
from offramp.upload import messages
from offramp.upload.record import Outcome
from offramp.upload.spool import Spool
from offramp.upload.ticket import Policy, Ticket
from offramp.v1 import export_pb2 as pb

log = logging.getLogger("offramp")


@dataclasses.dataclass
class _Local:
    """What an exporter has only in the process that uses it."""

    pid: int = dataclasses.field(default_factory=os.getpid)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    capturer: Capturer = dataclasses.field(default_factory=Capturer)
    session: Session | None = None
    explained_rank: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, ()


class Exporter:
    """Sends snapshots of a model to an export server, without making training wait.

    It can be pickled, and starts nothing until it is first used. The same code is right on every
    rank. docs/python-api.md describes each argument.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str,
        token: str | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep_best: int | None = None,
        keep_last: int | None = None,
        only_improved: bool = False,
        rank: int | None = None,
        keep_local: int = 0,
        spool_dir: str | os.PathLike[str] | None = None,
        spool_bytes: int | str | None = None,
        buffer_bytes: int | str | None = None,
    ) -> None:
        if mode not in ("min", "max"):
            raise UsageError(f'`mode` must be "min" or "max", not {mode!r}.')
        if monitor is None and (only_improved or keep_best is not None):
            raise UsageError("`only_improved` and `keep_best` need `monitor`, a metric's name.")
        self.run = names.check_run(run)
        self.best_score: float | None = None
        """The best monitored value so far. Set it when resuming, for `only_improved`."""
        self._policy = Policy(
            None if monitor is None else names.check_label("`monitor`", monitor),
            mode,
            names.check_count("keep_best", keep_best, least=1),
            names.check_count("keep_last", keep_last, least=1),
        )
        self._only_improved = only_improved
        self._rank = names.check_count("rank", rank, least=0)
        self._keep_local = names.check_count("keep_local", keep_local, least=0) or 0
        self._connection = Connection(address, token)
        self._spool = Spool(settings.spool_dir(spool_dir))
        self._buffer_bytes = settings.buffer_bytes(buffer_bytes)
        self._setup = messages.Setup(
            str(self._connection.address),
            self._connection.token,
            str(self._spool.folder),
            settings.spool_bytes(spool_bytes),
            settings.linger_seconds(),
        )
        self._last_submit_ns = 0
        self._process_local = _Local()

    def __repr__(self) -> str:
        return f"Exporter({self._setup.address!r}, run={self.run!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def submit(
        self,
        model: nn.Module | None,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        name: str = "",
        formats: Iterable[str] | None = None,
        dynamic_axes: Mapping[str, Any] | str | None = None,
        state_dict: Mapping[str, Any] | None = None,
        architecture: Any = None,
        local_only: bool = False,
        **conversion: Unpack[ConversionOptions],
    ) -> Job:
        """Copy the model and its example input, and return. The weights may change right after.

        Raises for the caller's mistakes, and never because of the network or the server.
        """
        if local_only and not self._keep_local:
            raise UsageError("`local_only` needs an Exporter with `keep_local` of 1 or more.")
        options: ExportOptions = {
            "formats": formats,
            "dynamic_axes": dynamic_axes,
            "state_dict": state_dict,
            "architecture": architecture,
            **conversion,
        }
        with self._local.lock, _collector_paused():
            ticket = self._ticket(
                name=names.check_label("`name`", name),
                step=request.parse_step(step),
                metrics=request.parse_metrics(metrics),
                keep_local=self._keep_local,
                local_only=local_only,
            )
            return self._submit(ticket, model, args, kwargs, options)[0]

    def check(
        self,
        model: nn.Module | None,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        **options: Unpack[ExportOptions],
    ) -> CheckReport:
        """Export as `submit` would, but wait, publish nothing, and raise if anything is wrong."""
        with self._local.lock:
            ticket = self._ticket(
                step=request.parse_step(step), metrics=request.parse_metrics(metrics), dry_run=True
            )
            if self._sends(model, options):
                self._connection.call("GetServerInfo", pb.GetServerInfoRequest())
            job, plan = self._submit(ticket, model, args, kwargs, options)
        status = job.wait(timeout)
        if plan is None and status.state is JobState.SKIPPED:
            return CheckReport(status)
        if plan is None or status.state is not JobState.SUCCEEDED:
            raise ExportFailed(status)
        tensors = {
            f"extra {key}" if name == EXTRAS else key: TensorInfo(
                DTYPES[entry.dtype][0], entry.shape, entry.size
            )
            for name, file in plan.tensor_files.items()
            for key, entry in file.header.entries.items()
        }
        return CheckReport(status, plan.source_files, tensors)

    def close(self, patience: float = CLOSE_PATIENCE_SECONDS) -> None:
        """Wait until the server holds every snapshot, though not until the exports end.

        After `patience` seconds without progress, or at once if the token is rejected, the rest
        stays in the spool, and the log says how to send it. `submit` may follow.
        """
        with self._local.lock:
            if self._local.session is not None:
                self._local.session.close(patience)

    def improves(self, metrics: Mapping[str, float]) -> bool:
        """Whether the monitored metric here is better than `best_score`."""
        loss = self._policy.loss(metrics)
        if loss is None or self.best_score is None:
            return loss is not None
        return loss < (self.best_score if self._policy.mode == "min" else -self.best_score)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the process that sends a model which is not sharded."""
        return self._own_rank().number == 0

    @property
    def _local(self) -> _Local:
        if self._process_local.pid != os.getpid():
            self._process_local = _Local()
        return self._process_local

    def _session(self) -> Session:
        local = self._local
        if local.session is None or not local.session.is_open:
            local.session = Session(self._setup, self._buffer_bytes)
            weakref.finalize(self, local.session.close_in_background).atexit = False
        return local.session

    def _ticket(self, **fields: Any) -> Ticket:
        # Strictly rising, even if the clock is set back: it is what orders a run's jobs.
        self._last_submit_ns = max(time.time_ns(), self._last_submit_ns + 1000)
        job_id, address = uuid.uuid4().hex[:24], self._setup.address
        return Ticket(
            job_id, address, self.run, self._last_submit_ns, policy=self._policy, **fields
        )

    def _own_rank(self) -> ranks.Rank:
        return ranks.detect() if self._rank is None else ranks.Rank(self._rank)

    def _sends(self, model: Any, options: ExportOptions) -> bool:
        return self.is_rank_zero or _is_sharded(model, options)

    def _submit(
        self, ticket: Ticket, model: Any, args: Any, kwargs: Any, options: ExportOptions
    ) -> tuple[Job, take.Plan | None]:
        if not self._sends(model, options):
            return self._skip_rank(ticket), None
        asked = request.parse(model, args, kwargs, options)
        held, shards = take.list_weights(asked.model, asked.state_dict)
        if held.distributed:
            if ticket.step is None and not ticket.dry_run:
                raise UsageError(
                    "A sharded model needs `step=`, by which the ranks find each other."
                )
            try:
                occasion = "check" if ticket.dry_run else str(ticket.step)
                job_id, part = ranks.join(self.run, occasion)
            except (TimeoutError, RuntimeError) as error:
                message = f"The ranks' rendezvous store did not answer: {error!r}"
                log.error("Offramp: %s FAILED. %s", ticket.label, message)
                return self._settled(ticket, JobState.FAILED, "no_rendezvous", message), None
            ticket = msgspec.structs.replace(ticket, job_id=job_id, part=part)

        if ticket.rank != 0:
            held = held.shards_only()
            asked = dataclasses.replace(asked, architecture=None)
        elif not ticket.dry_run and (passed_over := self._judge(ticket.metrics)):
            if ticket.part is None:
                return self._settled(ticket, JobState.SKIPPED, "not_improved", passed_over), None
            outcome = Outcome(JobState.SKIPPED, "not_improved", passed_over)
            self._session().handoff.withdraw(ticket, outcome)
            return Job(ticket.job_id, self._connection, self._spool), None

        plan = take.plan(
            held,
            shards,
            model=asked.model,
            inputs=asked.inputs,
            options=asked.options,
            architecture=asked.architecture,
            capturer=self._local.capturer,
        )
        self._session().send(msgspec.structs.replace(ticket, files=plan.extents), plan)
        if self._policy.monitor and not ticket.dry_run and self.improves(ticket.metrics):
            self.best_score = ticket.metrics[self._policy.monitor]
        return Job(ticket.job_id, self._connection, self._spool), plan

    def _judge(self, metrics: Mapping[str, float]) -> str | None:
        """Why `only_improved` passes over a snapshot with these metrics, if it does."""
        monitor = self._policy.monitor
        if monitor is not None and monitor not in metrics and (metrics or self._only_improved):
            raise UsageError(
                f"The exporter monitors {monitor!r}, and `metrics` has {sorted(metrics) or 'none'}."
            )
        if monitor is None or not self._only_improved or self.improves(metrics):
            return None
        return f"{monitor} is {metrics[monitor]:g}, and the best so far is {self.best_score}."

    def _skip_rank(self, ticket: Ticket) -> Job:
        rank = self._own_rank()
        message = f"This is rank {rank.number}, and rank 0 sends a model that is not sharded."
        if rank.variable is not None and not self._local.explained_rank:
            self._local.explained_rank = True
            log.warning(
                "Offramp: this process exports nothing, because %s=%d. If it trains a model of "
                "its own, pass rank=0 to its Exporter.",
                rank.variable,
                rank.number,
            )
        return self._settled(ticket, JobState.SKIPPED, "not_rank_zero", message)

    def _settled(self, ticket: Ticket, state: JobState, code: str, message: str) -> Job:
        status = ticket.status(state, JobError(code, message))
        return Job(ticket.job_id, self._connection, self._spool, settled=status)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A capture's short-lived objects would set off full collections, of 0.3 s in a large heap."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _is_sharded(model: Any, options: ExportOptions) -> bool:
    return (
        options.get("state_dict") is None
        and isinstance(model, nn.Module)
        and weights.is_distributed(model)
    )
