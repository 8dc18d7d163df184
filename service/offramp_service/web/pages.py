"""The pages, and the changes that can be made on them."""

from __future__ import annotations

from urllib.parse import quote

from flask import Blueprint, Response, abort, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from offramp.remote import wire
from offramp.v1 import export_pb2 as pb
from offramp_service.api.tokens import Role
from offramp_service.web.loading import loading_lines
from offramp_service.web.page_api import PageApi

pages = Blueprint("pages", __name__)

_ROWS = 50
_UNFINISHED = (pb.JOB_STATE_PENDING, pb.JOB_STATE_QUEUED, pb.JOB_STATE_RUNNING)


def _api() -> PageApi:
    return g.api  # type: ignore[no-any-return]


def _jobs(wanted: pb.ListJobsRequest) -> dict[str, object]:
    wanted.page_size, wanted.page_token = _ROWS, request.args.get("page", "")
    page = _api().ask(wanted)
    return {"jobs": list(map(wire.job_status, page.jobs)), "more": page.next_page_token}


@pages.get("/")
def runs() -> str:
    page = _api().ask(pb.ListRunsRequest(page_token=request.args.get("page", "")))
    found = list(map(wire.run_status, page.runs))
    return render_template("runs.html", runs=found, more=page.next_page_token)


@pages.get("/runs/<name>")
def run(name: str) -> str:
    status, logged = _api().run(name)
    only_failed = "failed" in request.args
    states = [pb.JOB_STATE_FAILED] * only_failed
    jobs = _jobs(pb.ListJobsRequest(run=name, states=states, newest_first=True))
    return render_template("run.html", run=status, logged=logged, only_failed=only_failed, **jobs)


@pages.get("/workers")
def workers() -> str:
    found = list(map(wire.worker_status, _api().ask(pb.ListWorkersRequest()).workers))
    queue = _jobs(pb.ListJobsRequest(states=_UNFINISHED))
    return render_template("workers.html", workers=found, **queue)


@pages.get("/jobs/<reference>")
def job(reference: str) -> str:
    api = _api()
    status = api.job(reference)
    manifest = api.manifest(status)
    return render_template(
        "job.html",
        job=status,
        manifest=manifest,
        log=api.ask(pb.GetJobLogsRequest(job=status.id)).text,
        loading=loading_lines(status, manifest),
        may_change=api.caller.role >= Role.NAMED,
    )


@pages.get("/jobs/<reference>/files/<path:name>")
def download(reference: str, name: str) -> Response:
    blocks, size = _api().open(reference, name)
    # Never shown: a job can publish any file, a page with a script included.
    disposition = f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2])}"
    headers = {"Content-Disposition": disposition, "Content-Length": str(size)}
    return Response(blocks, headers=headers, mimetype="application/octet-stream")


@pages.post("/jobs/<reference>")
def change(reference: str) -> ResponseReturnValue:
    api, alias = _api(), request.form.get("alias", "").strip()
    status = api.job(reference)
    changes = {
        "pin": pb.PinJobRequest(job=status.id, pinned=True),
        "unpin": pb.PinJobRequest(job=status.id, pinned=False),
        "retry": pb.RetryJobRequest(job=status.id),
        "cancel": pb.CancelJobRequest(job=status.id),
        "alias": pb.SetAliasRequest(job=status.id, alias=alias),
        "unalias": pb.DeleteAliasRequest(run=status.run, alias=alias),
    }
    if (action := request.form.get("action")) not in changes:
        abort(400, "There is no such action.")
    if action == "unalias" and alias not in status.aliases:
        abort(409, "That alias has moved to another job since the page was shown.")
    api.ask(changes[action])
    return redirect(url_for(".job", reference=status.id), 303)
