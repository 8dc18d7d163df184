"""What a button on a job's page asks for, and which exports that would leave unprotected."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from google.protobuf.message import Message

from offramp.remote.status import JobState, JobStatus
from offramp.v1 import export_pb2 as pb
from offramp_service.base.errors import Invalid, WrongState
from offramp_service.web.page_api import PageApi


@dataclass(frozen=True)
class Change:
    api: PageApi
    job: JobStatus
    action: str
    alias: str
    reason: str

    def request(self) -> Message | None:
        """None if it is so already, as after the first click of two."""
        job, alias = self.job, self.alias
        match self.action:
            case "pin" | "unpin":
                return pb.PinJobRequest(job=job.id, pinned=self.action == "pin")
            case "cancel":
                return pb.CancelJobRequest(job=job.id)
            case "retry":
                is_due = job.state in (JobState.FAILED, JobState.CANCELLED)
                return pb.RetryJobRequest(job=job.id) if is_due else None
            case "alias":
                return pb.SetAliasRequest(job=job.id, alias=alias, reason=self.reason)
            case "rollback":
                return pb.RollBackAliasRequest(
                    run=job.run, alias=alias, job_id=job.id, reason=self.reason
                )
            case "unalias" if alias in job.aliases:
                return pb.DeleteAliasRequest(run=job.run, alias=alias)
            case "unalias" if self.api.holder(job.run, alias):
                raise WrongState("That alias has moved to another job since the page was shown.")
            case "unalias":
                return None
        raise Invalid("There is no such action.")

    def exposed(self) -> list[JobStatus]:
        """The jobs that would lose their last mark, and that retention could then remove."""
        return [
            job
            for job in self._losing()
            if job.pinned + len(job.aliases) + len(job.previous_aliases) == 1
            and self.api.record(job.id).spec.policy.removes
        ]

    def previous(self) -> JobStatus | None:
        return self.api.holder(self.job.run, self.alias, previous=True)

    def _losing(self) -> Iterator[JobStatus]:
        job, holds = self.job, self.alias in self.job.aliases
        if (self.action == "unpin" and job.pinned) or (
            self.action in ("unalias", "rollback") and holds
        ):
            yield job
        displaces = self.action == ("unalias" if holds else "alias")
        if displaces and (previous := self.previous()) and previous.id != job.id:
            yield previous
