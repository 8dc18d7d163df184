"""A handle on one export, wherever it is: in a buffer, in the spool, or on the server."""

from __future__ import annotations

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from offramp.errors import (
    ArtifactNotFound,
    AuthenticationError,
    JobNotFound,
    ServerUnavailable,
    WaitTimeout,
)
from offramp.remote import artifacts, wire
from offramp.remote.connection import CALL_SECONDS, Connection
from offramp.remote.status import Artifact, JobError, JobState, JobStatus
from offramp.snapshot.format.description import WEIGHTS
from offramp.transport.meter import Meter
from offramp.transport.protocol import PROTOCOL
from offramp.upload.spool import LOST, Spool
from offramp.upload.spool.record import Outcome, Phase, in_memory
from offramp.v1 import export_pb2 as pb

log = logging.getLogger("offramp")

_GLANCE_SECONDS = 2.0
_LONG_POLL_SECONDS = 20.0
_CANCELLED = Outcome(JobState.CANCELLED, "cancelled", "It was cancelled before it was sent.")


class Job:
    """A handle on one export. Get one from `Exporter.submit` or from a `Client`.

    A job can be pickled. Each method that needs the server raises `ServerUnavailable` if it does
    not answer, `AuthenticationError` if the token may not make the call, and `JobNotFound` if the
    job was deleted.

    Attributes:
        id: The job's id, as the command line takes it.
    """

    def __init__(
        self, id: str, connection: Connection, spool: Spool, *, settled: JobStatus | None = None
    ) -> None:
        self.id = id
        self._connection = connection
        self._spool = spool
        self._settled = settled

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def status(self) -> JobStatus:
        """Ask how the job stands. While it is on this node, that needs no server.

        Returns:
            Its state, its files, and any error and warnings.
        """
        local = self._local()
        request = pb.GetJobRequest(job=self.id)
        timeout = _GLANCE_SECONDS if local else CALL_SECONDS
        return self._ask("GetJob", request, timeout, local)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job has ended, through any outage of the server.

        Args:
            timeout: How many seconds to wait. The default is no limit.

        Returns:
            The final status, whether the job succeeded or not.

        Raises:
            WaitTimeout: The time ran out. It is also a `TimeoutError`. The job goes on.
        """
        began = time.monotonic()
        deadline = began + (math.inf if timeout is None else timeout)
        while True:
            seconds = min(_LONG_POLL_SECONDS, max(0.001, deadline - time.monotonic()))
            request = pb.WaitJobRequest(job=self.id, timeout_seconds=seconds)
            try:
                status = self._ask("WaitJob", request, seconds + _GLANCE_SECONDS, self._local())
                if status.state.is_final:
                    return status
                last_seen = " ".join((f"It is {status.state}.", *status.warnings))
            except ServerUnavailable as error:
                last_seen = str(error)
            now = time.monotonic()
            if now >= deadline:
                raise WaitTimeout(f"Job {self.id} did not end within {timeout} s. {last_seen}")
            time.sleep(min(0.005 + (now - began) / 30, 0.5, deadline - now))

    def cancel(self) -> JobStatus:
        """Stop the job, on this node or on the server. One that has ended stays as it is.

        Returns:
            Its status afterwards.

        Raises:
            WaitTimeout: The snapshot was still being sent after 30 seconds.
        """
        deadline = time.monotonic() + CALL_SECONDS
        while not self._cancel_here():
            if time.monotonic() > deadline:
                raise WaitTimeout(f"Job {self.id} is being sent. Cancel it once it has arrived.")
            time.sleep(0.02)
        return self._ask("CancelJob", pb.CancelJobRequest(job=self.id), CALL_SECONDS, self._local())

    def retry(self) -> JobStatus:
        """Queue a failed or cancelled job again.

        Returns:
            Its status afterwards.

        Raises:
            RequestRejected: The job is in another state, or its snapshot is no longer kept.
        """
        return self._call("RetryJob", pb.RetryJobRequest(job=self.id))

    def logs(self) -> str:
        """Read the job's log.

        Returns:
            What its process printed in the last finished attempt. Empty before that.
        """
        if not self.status().attempts:
            return ""
        return str(self._connection.call("GetJobLogs", pb.GetJobLogsRequest(job=self.id)).text)

    def pin(self) -> None:
        """Protect the job from retention and deletion."""
        self._call("PinJob", pb.PinJobRequest(job=self.id, pinned=True))

    def unpin(self) -> None:
        """Lift a pin. Retention may remove the job a week later."""
        self._call("PinJob", pb.PinJobRequest(job=self.id, pinned=False))

    def set_alias(self, alias: str, *, reason: str = "") -> None:
        """Make `RUN@ALIAS` name this job, which protects it as a pin does.

        Args:
            alias: Spelled like a run's name. It moves here from any job that had it, and
                retention spares that one until the alias moves again, and for a week after.
            reason: For the alias's history.

        Raises:
            RequestRejected: The job has not succeeded, or the alias is `best`, `latest` or invalid.
        """
        self._call("SetAlias", pb.SetAliasRequest(job=self.id, alias=alias, reason=reason))

    def delete(self) -> None:
        """Delete the job and its files from the server, for good.

        Raises:
            RequestRejected: The job has not ended, is pinned, or has an alias.
        """
        self._connection.call("DeleteJob", pb.DeleteJobRequest(job=self.id))

    def download(
        self,
        folder: str | os.PathLike[str],
        *,
        names: Iterable[str] | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> Path:
        """Write the job's files into a folder. None is replaced until all have arrived whole.

        Of another export in the folder, the files that its manifest lists are removed.

        Args:
            folder: It is created if it is missing.
            names: The files to get, such as `["model.onnx"]`. The default is all.
            progress: Called with the size in bytes of each piece that arrives. Without it, a long
                download shows its progress on the standard error.

        Returns:
            The folder.

        Raises:
            ArtifactNotFound: The job has not ended, or has no file of one of those names.
            IntegrityError: A file does not match its digest.
        """
        status = self.status()
        wanted = list(status.artifacts if names is None else names) or [WEIGHTS]
        chosen = {name: _artifact(status, name) for name in wanted}
        if status.state is not JobState.SUCCEEDED:
            log.warning(
                "Offramp: job %s is %s, and has only %s.", self.id, status.state, ", ".join(chosen)
            )
        target = Path(folder).expanduser()
        with Meter("downloading", sum(each.size for each in chosen.values())) as meter:
            artifacts.download(self._connection, self.id, chosen, target, progress or meter.advance)
        return target

    def read(self, name: str) -> bytes:
        """Read one of the job's files into memory.

        Args:
            name: Such as `"model.onnx"` or `"manifest.json"`.

        Returns:
            Its contents.

        Raises:
            ArtifactNotFound: The job has not ended, or has no such file.
            IntegrityError: The file does not match its digest.
        """
        return b"".join(self._stream(name))

    def state_dict(self) -> dict[str, Any]:
        """Read the weights as they were submitted. A failed job has them too. This needs torch.

        Returns:
            A state dict on the CPU, with the original dtypes. Tied keys share one tensor.

        Raises:
            ArtifactNotFound: The job has not ended, or stored no weights.
            IntegrityError: The file does not match its digest.
        """
        from offramp.snapshot.format.tensors import read_state_dict

        memory = bytearray()
        for data in self._stream(WEIGHTS):
            memory += data
        return read_state_dict(WEIGHTS, memory)

    def _stream(self, name: str) -> Iterable[bytes]:
        artifact = _artifact(self.status(), name)
        with Meter("downloading", artifact.size) as meter:
            for data in artifacts.stream(self._connection, self.id, name, artifact):
                meter.advance(len(data))
                yield data

    def _call(self, method: str, request: Any, timeout: float = CALL_SECONDS) -> JobStatus:
        return wire.job_status(self._connection.call(method, request, timeout).job)

    def _ask(self, method: str, request: Any, timeout: float, local: JobStatus | None) -> JobStatus:
        """Ask the server, and fall back on the `local` status.

        Read `local` before calling this. A job only ever moves from the node to the server, so
        in that order it cannot be missed in both places.
        """
        if self._settled is not None:
            return self._settled
        try:
            try:
                return self._call(method, request, timeout)
            except JobNotFound:
                if local and not local.state.is_final:  # It may be why the job is still here.
                    self._connection.require(PROTOCOL, timeout)
                raise
        except (JobNotFound, ServerUnavailable, AuthenticationError) as error:
            futile = method == "WaitJob" and isinstance(error, AuthenticationError)
            if local is None or (futile and not local.state.is_final):
                raise
            held_up = not (isinstance(error, JobNotFound) or local.state.is_final)
            return dataclasses.replace(local, warnings=(str(error),) if held_up else ())

    def _of_same_server(self, reference: str) -> Job:
        return Job(reference, self._connection, self._spool)

    def _local(self) -> JobStatus | None:
        if record := in_memory.get(self.id):
            return record.status()
        for record in self._spool.find(self.id):
            if self._spool.is_abandoned(record):
                return record.submission.status(LOST.state, JobError(LOST.code, LOST.message))
            if record.phase is not Phase.KEPT or record.submission.local_only:
                return record.status()
        return None

    def _cancel_here(self) -> bool:
        """False while the snapshot is in a buffer, or on its way out."""
        with suppress(KeyError):
            return in_memory[self.id].phase is Phase.ENDED
        for record in self._spool.find(self.id):
            if record.is_unsent and record.outcome is None:
                if (entry := self._spool.claim(record.submission)) is None:
                    return False
                with entry:
                    entry.give_up(_CANCELLED)
        return True


def _artifact(status: JobStatus, name: str) -> Artifact:
    if name in status.artifacts:
        return status.artifacts[name]
    if not status.state.is_final:
        raise ArtifactNotFound(f"Job {status.id} is still {status.state}. Wait for it first.")
    stored = ", ".join(status.artifacts) or "nothing"
    cause = f" It is {status.state}: {status.error}" if status.error else ""
    raise ArtifactNotFound(f"Job {status.id} has no {name}; it stored {stored}.{cause}")
