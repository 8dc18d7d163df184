"""The pages, and the changes that can be made on them."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from flask import Blueprint, Response, g, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from offramp.remote import wire
from offramp.remote.status import JobStatus
from offramp.report import sections
from offramp.v1 import export_pb2 as pb
from offramp_export.manifest import Manifest
from offramp_service.api.tokens import Role
from offramp_service.base.errors import Invalid, Outage, WrongState
from offramp_service.db.model import BEST, LATEST, State
from offramp_service.runs.marks import GRACE_SECONDS
from offramp_service.web import browsing
from offramp_service.web.browsing import Paged
from offramp_service.web.changes import Change
from offramp_service.web.loading import loading_lines
from offramp_service.web.page_api import PageApi

pages = Blueprint("pages", __name__)


def _api() -> PageApi:
    return g.api  # type: ignore[no-any-return]


def _asked(name: str) -> str:
    return "".join(filter(str.isprintable, request.args.get(name, ""))).strip()


def _paged(rows: list[str]) -> Paged[str]:
    return Paged.of(rows, request.args.get("page", 1, type=int))


@pages.get("/")
def runs() -> str:
    page = _paged(_api().run_names(_asked("q"), by_name=_asked("sort") == "name"))
    return render_template("runs.html", runs=_api().runs(page.rows), page=page)


@pages.get("/runs/<name>")
def run(name: str) -> str:
    api = _api()
    status, logged = api.run(name)
    only_failed, column = "failed" in request.args, _asked("sort")
    listed = [job for job in logged[::-1] if job.state is State.FAILED or not only_failed]
    # A search also finds the jobs that retention has removed.
    found, remark = browsing.matching(listed, _asked("q"))
    found = [job for job in found if _asked("q") or not job.removed]
    if column:
        is_falling = sections.is_better_high(status, column) != ("reverse" in request.args)
        found = browsing.by_value(found, column, highest_first=is_falling)
    page = _paged([job.id for job in found])
    return render_template(
        "run.html",
        run=status,
        logged=logged,
        jobs=api.jobs(page.rows),
        page=page,
        remark=remark,
        only_failed=only_failed,
        column=column or status.monitor or "",
        columns=sorted({name for job in logged[-browsing.ROWS :] for name in job.values}),
        histories={
            alias: api.history(name, alias)
            for alias in status.aliases
            if alias not in (BEST, LATEST)
        },
    )


@pages.get("/workers")
def workers() -> str:
    found = list(map(wire.worker_status, _api().ask(pb.ListWorkersRequest()).workers))
    page = _paged(_api().unfinished())
    return render_template("workers.html", workers=found, jobs=_api().jobs(page.rows), page=page)


@pages.get("/jobs/<reference>")
def job(reference: str) -> str:
    return _job_page(_api().job(reference))


def _job_page(status: JobStatus, refusal: str = "") -> str:
    api, outage = _api(), ""
    try:
        manifest = api.manifest(status)
    except Outage as error:
        manifest, outage = Manifest(), str(error)
    return render_template(
        "job.html",
        job=status,
        names=[name for name in (BEST, LATEST) if api.holder_id(status.run, name) == status.id],
        manifest=manifest,
        outage=outage,
        refusal=refusal,
        log="" if status.removed else api.ask(pb.GetJobLogsRequest(job=status.id)).text,
        loading=loading_lines(status, manifest, g.address),
        may_retry=api.may_retry(status),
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
    status = _api().job(reference)
    _api().caller.require(Role.NAMED)
    fields = (request.form.get(name, "").strip() for name in ("action", "alias", "reason"))
    asked = Change(_api(), status, *fields)
    try:
        wanted, is_rollback = asked.request(), asked.action == "rollback"
        if wanted and "confirmed" not in request.form and (is_rollback or asked.exposed()):
            until = datetime.now(UTC) + timedelta(seconds=GRACE_SECONDS)
            return render_template("confirm.html", change=asked, until=until)
        if wanted:
            _api().ask(wanted)
    except (Invalid, WrongState) as error:
        if asked.action != "retry" or _api().job(status.id).state == status.state:
            return _job_page(status, str(error)), 400 if isinstance(error, Invalid) else 409
    if asked.action == "rollback":
        return redirect(url_for(".run", name=status.run), 303)
    return redirect(url_for(".job", reference=status.id), 303)
